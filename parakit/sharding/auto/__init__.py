"""Plans that are worked out from a model and a mesh."""
