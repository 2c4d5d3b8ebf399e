"""Torch's distributed checkpoints."""
