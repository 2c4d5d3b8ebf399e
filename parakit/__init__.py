"""Mesh, sharding and checkpoint primitives for PyTorch, driven from Jupyter."""

from typing import Any as _Any

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Each is imported on first use, so planning needs no torch.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)


def load_ipython_extension(shell: _Any) -> None:
    """Called by `%load_ext parakit`."""
    from parakit.cluster.notebook.magics import register

    register(shell)
