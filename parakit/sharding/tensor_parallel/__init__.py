"""Linear layers that are split by columns or rows, and the activations between them."""
