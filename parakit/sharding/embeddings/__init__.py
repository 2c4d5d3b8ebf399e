"""Embedding tables that are split over ranks."""
