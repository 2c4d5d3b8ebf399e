"""Converts and compares checkpoints of any format, in one process."""
