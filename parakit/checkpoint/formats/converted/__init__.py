"""Tensors that are renamed, stacked, cut or computed from those of another checkpoint."""
