"""Each kind of parallelism."""
