"""Joins sharding and checkpoints for outside libraries, none of which parakit needs."""
