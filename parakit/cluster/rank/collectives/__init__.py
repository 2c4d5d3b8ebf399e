"""A rank's guarded collectives."""
