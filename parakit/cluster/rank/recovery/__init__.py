"""A rank's part in recovering from a fault."""
