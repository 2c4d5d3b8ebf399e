"""Stores and restores training state."""
