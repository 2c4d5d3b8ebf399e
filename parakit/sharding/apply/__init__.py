"""Applies a plan's rules to a model."""
