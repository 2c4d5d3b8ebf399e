"""Data parallelism, with whole or sharded parameters."""
