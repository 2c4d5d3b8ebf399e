"""Changes what a module does when called, and keeps its class, names and signature."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from parakit.sharding.parallel.activations.tensor import SplitTensor
from parakit.sharding.parallel.replay import Replay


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
    # Keyword arguments go in as one value, so that none is taken for an option of `checkpoint`.
    if torch.compiler.is_compiling():
        options: dict[str, Any] = {"context_fn": _KEEP_RANDOM_RESULTS} if has_dtensors else {}
        return checkpoint(
            lambda named, *rest: forward(*rest, **named), kwargs, *args, use_reentrant=False, **options
        )
    replay, calls = Replay((args, kwargs)), itertools.count()

    def run(named: dict[str, Any], *rest: Any) -> Any:
        _forget_gathers(*rest, *named.values())
        try:
            with replay.rewound() if next(calls) else nullcontext():
                return forward(*rest, **named)
        finally:
            _forget_gathers(*rest, *named.values())

    return checkpoint(run, kwargs, *args, use_reentrant=False)


def _forget_gathers(*inputs: Any) -> None:
    """A kept input must not keep its gathered copy, and both runs must gather alike."""
    for each in inputs:
        if isinstance(each, SplitTensor):
            each.forget()


def _policy(_: object, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Torch 2.13 cannot save both a DeviceMesh and a random state for a compiled backward pass."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())
    return CheckpointPolicy.MUST_SAVE if is_random else CheckpointPolicy.PREFER_RECOMPUTE


_KEEP_RANDOM_RESULTS = functools.partial(create_selective_checkpoint_contexts, _policy)
