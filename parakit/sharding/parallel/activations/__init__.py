"""Activations that keep their whole shape while each rank holds a share."""
