"""Applies a sharding plan to a model."""
