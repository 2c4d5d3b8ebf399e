"""Private parts of autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd takes this tensor for a view of another."""
    return tensor._base is not None


def after_backward(callback: Callable[[], None]) -> None:
    """Runs a function at the end of the backward pass that is in progress."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    """Whether this thread is in a backward pass, as it is when a checkpointed module runs again."""
    return torch._C._current_graph_task_id() != -1


def hook_accumulation(
    param: torch.Tensor, before: Callable[[Any], Any], after: Callable[[Any], Any] | None = None
) -> None:
    """Calls `before(grad)` and `after(param)` around each accumulation, also if it is unfrozen only later."""
    is_trained = param.requires_grad
    param.requires_grad_().register_hook(before)
    # Converting a DTensor swaps it for one that lists the old hooks, but runs none until they are set again.
    param._backward_hooks = param._backward_hooks
    if after is not None:
        param.register_post_accumulate_grad_hook(after)
        param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
    param.requires_grad_(is_trained)


def will_accumulate(param: torch.Tensor) -> bool:
    """Whether the gradient that is arriving goes into `.grad`, which it does not in `torch.autograd.grad`."""
    try:
        return torch._C._will_engine_execute_node(get_gradient_edge(param).node)
    except RuntimeError:
        return False
