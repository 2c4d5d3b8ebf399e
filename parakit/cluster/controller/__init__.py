"""The notebook's side of a set of ranks."""
