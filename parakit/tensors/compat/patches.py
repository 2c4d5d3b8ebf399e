"""Every lasting change that sharding makes to torch. None is made before a model is sharded or replicated.

- One hook before every optimizer's step.
- DTensor's handlers of the operations on lists of tensors: foreach, fused, and GradScaler's unscaling.
- One method on Tensor, by which compiled code takes a plain gradient for a split activation.

The cluster's own changes are listed in its folder.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from parakit.tensors.compat import foreach

# It may return the (args, kwargs) that the step gets instead, the optimizer being the first of the args.
StepHook = Callable[[Optimizer, Any, Any], Any]

_STEP_HOOKS: list[StepHook] = []


def before_steps(hook: StepHook) -> None:
    """From now on, calls `hook(optimizer, args, kwargs)` before each optimizer step, once."""
    if not _STEP_HOOKS:
        register_optimizer_step_pre_hook(torch.compiler.disable(_run_step_hooks))
    if hook not in _STEP_HOOKS:
        _STEP_HOOKS.append(hook)


def _run_step_hooks(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    results = [hook(optimizer, args, kwargs) for hook in _STEP_HOOKS]
    return next(filter(None, results), None)


def handle_lists(unscale: Callable[..., None]) -> None:
    """Lets operations on lists take any mix of plain tensors and DTensors, on any meshes.

    For a list with a DTensor in it, GradScaler will call `unscale(operation, grads, found_inf, factor)`.
    """
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    unscaling = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    handlers[unscaling] = lambda operation, args, kwargs: unscale(operation, *args)

    def as_torch_does(operation: Any, args: Any, kwargs: Any) -> Any:
        ours = handlers.pop(operation)
        try:
            return operation(*args, **kwargs)
        finally:
            handlers[operation] = ours

    for operation in foreach.elementwise_operations():
        handlers[operation] = lambda *call: foreach.run_on_pieces(*call, otherwise=as_torch_does)


def convert_plain_gradients(convert: Callable[..., torch.Tensor | None]) -> None:
    """Has compiled code call `convert(gradient, metadata, kind)` where it expected a subclass's gradient.

    Without this, or where that returns None, torch raises.
    """
    torch.Tensor.__coerce_same_metadata_as_tangent__ = convert  # type: ignore[attr-defined]
