"""A state as plain data."""
