"""Layouts to and from live tensors, and walks over nested values."""
