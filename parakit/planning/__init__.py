"""Save plans, load plans and memory per rank, computed without processes."""
