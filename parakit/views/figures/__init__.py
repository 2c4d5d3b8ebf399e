"""Scenes as matplotlib figures."""
