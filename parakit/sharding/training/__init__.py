"""The training step of a sharded model."""
