"""Between the live objects of a training state and the tree that is saved."""
