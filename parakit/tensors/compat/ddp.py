"""Private parts of DistributedDataParallel and of nn.Module's call."""

from __future__ import annotations

import inspect
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn


def broadcast_together(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    """Gives the tensors the values of the group's first rank, in a few large messages."""
    if tensors:  # Through `.data`, since a backward pass may still need a buffer.
        dist._broadcast_coalesced(group, [tensor.data for tensor in tensors], 250 * 2**20, 0)


def call_hooks(module: nn.Module) -> list[Any]:
    """The module's own hooks that a call of it would run."""
    kinds = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return [hook for hooks in kinds for hook in hooks.values()]


def outermost_running_module(default: nn.Module) -> nn.Module:
    """The module whose call this thread entered first and has not left."""
    outermost, frame = default, inspect.currentframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            outermost = frame.f_locals["self"]
        frame = frame.f_back
    return outermost
