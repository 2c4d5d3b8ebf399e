"""Models of the transformers library: plans for them, and their weights in both directions."""
