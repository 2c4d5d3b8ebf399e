"""Looks for the fastest plan that fits."""
