"""Data parallelism with whole copies."""
