"""Moves bytes between tensors and files."""
