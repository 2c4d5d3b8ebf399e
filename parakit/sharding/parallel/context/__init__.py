"""Sequence and context parallelism."""
