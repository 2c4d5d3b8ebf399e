"""Applies FSDP2 to a plan's units, and guards the places where it would be silently wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from parakit.sharding.plan.resolved import Resolved
from parakit.sharding.stale import trained_parameter
from parakit.tensors.compat.autograd import is_view
from parakit.tensors.compat.fsdp import hook_as_output, replicate_unit
from parakit.tensors.groups import device_mesh
from parakit.tensors.nested import apply_to_tensors

# How far into a unit's output to look for tensors.
_DEPTH = 8


def apply_fsdp(resolved: Resolved) -> None:
    """Makes the plan's units FSDP modules."""
    plan, model = resolved.plan, resolved.model
    options: dict[str, Any] = {
        "mesh": device_mesh(plan.mesh, plan.data_axes),
        "mp_policy": MixedPrecisionPolicy(plan.param_dtype, plan.reduce_dtype),
    }
    members = resolved.parameters_by_unit()
    # Parents first, with the parameters looked up afresh: in the other order, ties are silently lost.
    for unit in resolved.units:
        unit.register_forward_hook(_without_views)
        unit.register_forward_hook(_hook_hidden_outputs)
        others = set(unit.parameters()) - {placed.current() for placed in members[unit]}
        (fully_shard if plan.fully_shard else replicate_unit)(unit, ignored_params=others, **options)
    # FSDP keeps the root gathered from its forward to its backward. If no backward comes, those copies
    # would show in parameters(), and would hide later updates from the next forward.
    model.register_forward_pre_hook(_reshard, prepend=True)
    model.register_forward_hook(_reshard_unless_training)
    of_root = {placed.current() for placed in members[model]}
    for module in model.modules():
        if not of_root.isdisjoint(module.parameters()):
            vars(module)["zero_grad"] = partial(_zero_grad, module)


@torch.compiler.disable
def _reshard(model: Any, *_: object) -> None:
    model.reshard()


@torch.compiler.disable
def _without_views(_: nn.Module, __: object, output: Any) -> Any:
    """FSDP hooks a unit's output, and a view silently loses that hook when it is changed in place."""
    copies: dict[Tensor, Tensor] = {}

    def copy_view(tensor: Tensor) -> Tensor:
        if tensor.requires_grad and is_view(tensor) and tensor not in copies:
            copies[tensor] = tensor.clone()
        return copies.get(tensor, tensor)

    copied = apply_to_tensors(copy_view, output)
    return copied if copies else output


@torch.compiler.disable
def _hook_hidden_outputs(unit: nn.Module, _: object, output: Any) -> None:
    """FSDP reduces nothing unless a gradient passes a tensor that it has found among a unit's outputs. It
    does not look into objects, such as a distribution, nor at a loss that is left in an attribute.
    """
    if torch.is_grad_enabled():
        kept = [value for value in vars(unit).values() if isinstance(value, Tensor)]
        for tensor in (*kept, *_hidden_tensors(output)):
            if tensor.grad_fn is not None:
                hook_as_output(unit, tensor)


def _hidden_tensors(output: Any) -> Iterator[Tensor]:
    level, seen = [(output, False)], set()
    for _ in range(_DEPTH):
        level, above = [], level
        for entry, is_hidden in above:
            if isinstance(entry, Tensor):
                yield from [entry] if is_hidden else []
            elif id(entry) not in seen:
                seen.add(id(entry))
                is_hidden |= type(entry) not in (dict, list, tuple)
                level += [(inner, is_hidden) for inner in _contents(entry)]


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping | list | tuple):
        return value.values() if isinstance(value, Mapping) else value
    if isinstance(value, nn.Module | ModuleType | type):
        return ()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return getattr(value, "__dict__", {}).values()


def _zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
    """Between a forward pass and its backward pass, Module.zero_grad reaches only the gathered copies."""
    type(module).zero_grad(module, set_to_none)
    for param in module.parameters():
        if (trained := trained_parameter(param)) is not param and trained.grad is not None:
            trained.grad = None if set_to_none else trained.grad.zero_()


def _reshard_unless_training(model: nn.Module, *_: object) -> None:
    if not torch.is_grad_enabled():
        _reshard(model)
