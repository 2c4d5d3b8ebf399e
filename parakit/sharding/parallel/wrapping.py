"""Changes what a module does when called, and keeps its class, names and signature."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


def wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """From now on the module's forward is `around(its forward until now, *args, **kwargs)`.

    Unlike a pair of hooks, a wrapper can clean up after an interrupt too.
    """
    inner = module.forward

    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return around(inner, *args, **kwargs)

    module.forward = forward


def recomputed(has_dtensors: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Activation checkpointing. `has_dtensors` says whether the module computes with split parameters."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {"use_reentrant": False}
    if has_dtensors and torch.compiler.is_compiling():
        options["context_fn"] = _KEEP_RANDOM_RESULTS
    # Keyword arguments go in as one value, so that none is taken for an option of `checkpoint`.
    return checkpoint(lambda named, *rest: forward(*rest, **named), kwargs, *args, **options)


def _policy(_: object, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Torch 2.13 cannot save both a DeviceMesh and a random state for a compiled backward pass."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())
    return CheckpointPolicy.MUST_SAVE if is_random else CheckpointPolicy.PREFER_RECOMPUTE


_KEEP_RANDOM_RESULTS = functools.partial(create_selective_checkpoint_contexts, _policy)
