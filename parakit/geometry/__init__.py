"""Meshes, boxes, layouts and their overlaps: plain values that need no torch."""
