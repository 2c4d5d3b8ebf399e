"""Private parts of autograd and of tensors, for watching a training step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

FORWARD_CODE = nn.Module._call_impl.__code__
BACKWARD_CODE = torch.autograd.backward.__code__
STEP_CODE = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def is_tracing() -> bool:
    """Whether a compiler, a transform or a dispatch mode would see the tensor operations made here."""
    transformed = torch._C._are_functorch_transforms_active()
    return torch.compiler.is_compiling() or transformed or torch._C._len_torch_dispatch_stack() > 0


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    try:
        return tensor._version
    except RuntimeError:  # An inference tensor keeps no count.
        return 0


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether this is a dense tensor with memory behind it. FSDP frees that of its gathered parameters."""
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and not (tensor.is_meta or tensor.is_nested)
    return plain and torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() > 0


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether a tensor has elements but no memory, like FSDP's gathered parameters between their uses."""
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and torch._C._has_storage(tensor)
    return plain and not tensor.is_meta and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def end_broken_checkpoints(frames: Iterable[FrameType]) -> None:
    """Older versions of torch leave a failed `checkpoint`'s hooks active for as long as its frame lives."""
    for frame in frames:
        if frame.f_globals is vars(torch.utils.checkpoint):
            for value in frame.f_locals.values():
                if inspect.isgenerator(value) and value.gi_code.co_filename == frame.f_code.co_filename:
                    value.close()


def after_backward(callback: Callable[[], Any]) -> None:
    """Runs `callback` when the current backward pass ends, before those queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def around_backward(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Runs every backward pass of this process inside `context()`."""
    run = torch.autograd._engine_run_backward

    @functools.wraps(run)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context():
            return run(*args, **kwargs)

    torch.autograd._engine_run_backward = wrapped
