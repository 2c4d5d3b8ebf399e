"""Changes what a module does when called, and keeps its class, names and signature."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """From now on the module's forward is `around(its forward until now, *args, **kwargs)`.

    Unlike a pair of hooks, a wrapper can clean up after an interrupt too.
    """
    inner = module.forward

    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return around(inner, *args, **kwargs)

    module.forward = forward


def recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Activation checkpointing."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Keyword arguments go in as one value, so that none is taken for an option of `checkpoint`.
    return checkpoint(lambda named, *rest: forward(*rest, **named), kwargs, *args, use_reentrant=False)
