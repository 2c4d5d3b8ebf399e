"""Warns, once, of trainable parameters whose copies would drift apart on ranks with different batches."""

from __future__ import annotations

import warnings
import weakref
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from parakit.geometry.mesh import Axes, Mesh
from parakit.geometry.text import format_count
from parakit.sharding.parallel import marks
from parakit.sharding.parallel.data.replica import Replica
from parakit.tensors.compat.ddp import outermost_running_module
from parakit.tensors.compat.patches import before_steps
from parakit.tensors.describe import is_distributed, layout_of

_WATCHED: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_CHECKED: weakref.WeakSet[Any] = weakref.WeakSet()  # Models and optimizers.
_EXCUSED = WeakIdKeyDictionary()  # Parameters that have had their warning, or that need none.
_HANDLES: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def watch(module: nn.Module) -> None:
    """Checks the model around a data-parallel module when it first runs, and each optimizer that trains it.

    Not sooner, because the other parts of the model may be about to get their own call.
    """
    _WATCHED.add(module)
    before_steps(_on_step)
    _watch_calls(module)


def _watch_calls(module: nn.Module) -> None:
    """Hooks only the outermost modules that can be called: a hook in a compiled block breaks its graph."""
    if type(module).forward is nn.Module.forward:
        for child in module.children():
            _watch_calls(child)
    elif module not in _HANDLES:
        _HANDLES[module] = module.register_forward_pre_hook(on_call)


@torch.compiler.disable
def on_call(module: nn.Module, *_: Any) -> None:
    """Checks the running model, if this is the first call of a watched module."""
    if not torch.is_grad_enabled() or module not in _HANDLES:
        return
    _HANDLES.pop(module).remove()
    model = outermost_running_module(default=module)
    if model not in _CHECKED:
        _CHECKED.add(model)
        for inner in model.modules():
            if isinstance(inner, FSDPModule | DistributedDataParallel) and not marks.plan_of(inner):
                _EXCUSED.update(dict.fromkeys(inner.parameters()))
        _check({param: repr(name) for name, param in model.named_parameters()})


def _on_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer not in _CHECKED:
        _CHECKED.add(optimizer)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        _check({param: f"one of shape {tuple(param.shape)}" for param in params if param.grad is not None})


def _check(labels: dict[Any, str]) -> None:
    if not dist.is_initialized():
        return
    in_step, other_batches = _survey(labels)
    adrift = [
        param
        for param in labels
        if param.requires_grad
        and param not in _EXCUSED
        and _copies(param) & other_batches - in_step.get(param, set())
    ]
    if adrift:
        _EXCUSED.update(dict.fromkeys(adrift))
        shown = ", ".join(labels[param] for param in adrift[:5]) + (", ..." if len(adrift) > 5 else "")
        warnings.warn(
            f"The ranks bring different batches, but nothing synchronises the gradients of "
            f"{format_count(len(adrift), 'trainable parameter')}: {shown}. The copies will drift apart. Call "
            "pk.replicate on the whole model, or for sharded parameters name the axis in their plan's "
            "batch=. If you mean it, list the modules in pk.replicate's ignored_modules.",
            stacklevel=2,
        )


def _survey(params: dict[Any, str]) -> tuple[dict[Tensor, set[int]], set[int]]:
    """With which ranks each parameter's gradient is reduced, and which ranks have another batch than this."""
    rank = dist.get_rank()
    in_step: dict[Tensor, set[int]] = {}
    other_batches: set[int] = set()
    twins, along = {rank}, cache(_along)
    for owner in {inner for module in _WATCHED for inner in module.modules()}:
        plan = marks.plan_of(owner)
        for name, param in owner.named_parameters(recurse=False):
            if plan is not None and param in params and (marked := marks.synchronised_axes(owner, name)):
                in_step[param] = along(marked[0], tuple(marked[1]))
                other_batches |= along(plan.mesh, plan.batch_axes)
                twins |= along(plan.mesh, tuple(axis for axis in marked[1] if axis not in plan.batch_axes))
    for replica in Replica.all():
        _EXCUSED.update({param: None for module in replica.ignored for param in module.parameters()})
        for param in replica.params():
            if param in params:
                in_step[param] = in_step.get(param, set()) | set(replica.ranks)
                other_batches |= set(replica.ranks)
    return in_step, other_batches - twins


def _copies(param: Tensor) -> set[int]:
    """The ranks that hold a part of this parameter."""
    return set(layout_of(param).mesh.ranks if is_distributed(param) else range(dist.get_world_size()))


def _along(mesh: Mesh, axes: Axes) -> set[int]:
    return {member for group in mesh.groups(axes) if dist.get_rank() in group for member in group}
