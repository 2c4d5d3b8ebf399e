"""Runs ranks from a notebook or a script."""
