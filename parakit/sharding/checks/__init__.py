"""Checks that a sharded model is the model that it was."""
