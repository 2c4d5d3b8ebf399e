"""The `parakit` command."""

from parakit.cli.running import main

__all__ = ["main"]
