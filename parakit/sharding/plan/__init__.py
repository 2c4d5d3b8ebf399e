"""Sharding plans, and the rules that they resolve to. Nothing here needs a process."""
