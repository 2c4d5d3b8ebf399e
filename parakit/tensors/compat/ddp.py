"""Private parts of DistributedDataParallel and of nn.Module's call."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def stand_in(module: nn.Module, params: Collection[int], owners: Collection[nn.Module]) -> nn.Module:
    """A tree with a module's names, but only the parameters with these ids and the buffers of `owners`.

    DDP's own list of names to ignore misses parameters of the root and tied ones.
    """
    is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    result = nn.Embedding(0, 0, sparse=True) if is_sparse else nn.Module()
    result._parameters = {name: p for name, p in module._parameters.items() if id(p) in params}
    result._forward_pre_hooks = module._forward_pre_hooks  # Only the real module is ever called.
    if module in owners:
        plain = {name: buffer for name, buffer in module._buffers.items() if not isinstance(buffer, DTensor)}
        # The same dict, if possible, so that a buffer that is replaced stays in view.
        result._buffers = module._buffers if len(plain) == len(module._buffers) else plain
    result._modules = {name: stand_in(child, params, owners) for name, child in module.named_children()}
    return result


def before_forward(ddp: DistributedDataParallel, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """What DDP does before it calls its module."""
    return ddp._pre_forward(*args, **kwargs)


def after_forward(ddp: DistributedDataParallel, output: Any) -> Any:
    """What DDP does after it has called its module."""
    return ddp._post_forward(output)


def expect_backward(ddp: DistributedDataParallel) -> None:
    """Makes DDP reduce the gradients of a backward pass whose forward pass it did not see."""
    ddp.reducer.prepare_for_backward([])


def awaits_gradients(ddp: DistributedDataParallel) -> bool:
    """Whether DDP has seen some gradients of a backward pass, but not all."""
    try:
        if hasattr(ddp, "reducer"):
            ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def retire(ddp: DistributedDataParallel) -> None:
    """Stops DDP from touching its parameters' gradients."""
    if hasattr(ddp, "reducer"):
        ddp._remove_autograd_hooks()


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
