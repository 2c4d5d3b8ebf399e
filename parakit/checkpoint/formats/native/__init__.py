"""parakit's own format."""
