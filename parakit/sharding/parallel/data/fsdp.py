"""Applies FSDP2 to a plan's units, and guards the places where it would be silently wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import TensorSpec
from parakit.sharding.plan.data_meshes import data_mesh
from parakit.sharding.plan.experts import expert_layers
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.stale import trained_parameter
from parakit.tensors.compat.autograd import is_view
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.compat.fsdp import hook_as_output, replicate_unit, unhook_unit
from parakit.tensors.dtensor import from_local
from parakit.tensors.groups import current_rank, device_mesh
from parakit.tensors.nested import apply_to_tensors

# How far into a unit's output to look for tensors.
_DEPTH = 8


def apply_fsdp(resolved: Resolved) -> None:
    """Makes the plan's units FSDP modules."""
    plan, model = resolved.plan, resolved.model
    members = resolved.parameters_by_unit()
    # Parents first, with the parameters looked up afresh: in the other order, ties are silently lost.
    layers = expert_layers(model, resolved.styles)
    experts = {part: layer for layer in layers for part in layer.parts}
    for unit in resolved.units:
        if members[unit] and current_rank() not in members[unit][0].layout.mesh:
            _leave_to_others(members[unit])
        elif unit in experts and experts[unit].is_listed:
            _make_unit(unit, members[unit], plan, casts_inputs=False)
            unhook_unit(unit)
        else:
            unit.register_forward_hook(_prepare_output)
            _make_unit(unit, members[unit], plan, casts_inputs=unit not in experts or unit is model)
    units = [unit for unit in resolved.units if isinstance(unit, FSDPModule)]
    # FSDP keeps the root gathered from its forward to its backward. If no backward comes, those copies
    # would show in parameters(), and would hide later updates from the next forward.
    model.register_forward_pre_hook(_reshard, prepend=True)
    model.register_forward_pre_hook(partial(_allocate_for_training, units), prepend=True)
    model.register_forward_hook(_reshard_unless_training)
    of_root = {placed.current() for placed in members[model]}
    for module in model.modules():
        if not of_root.isdisjoint(module.parameters()):
            vars(module)["zero_grad"] = partial(_zero_grad, module)


def _make_unit(unit: nn.Module, members: list[Placed], plan: PlanOptions, *, casts_inputs: bool) -> None:
    data = data_mesh(plan, members[0].spanned if members else ())
    mesh = members[0].layout.mesh if members else data.mesh
    for placed in members:
        _move_to(mesh, placed)
    dims = {p.current(): dim for p in members for dim, axes in enumerate(p.layout.dims) if data.shard in axes}
    options: Any = {"shard_placement_fn": lambda param: Shard(dims[param])} if any(dims.values()) else {}
    (replicate_unit if data.shard is None else fully_shard)(
        unit,
        mesh=device_mesh(mesh, data.axes),
        mp_policy=MixedPrecisionPolicy(plan.param_dtype, plan.reduce_dtype, cast_forward_inputs=casts_inputs),
        ignored_params=set(unit.parameters()) - {placed.current() for placed in members},
        **options,
    )


def _move_to(mesh: Mesh, placed: Placed) -> None:
    """FSDP joins its mesh with that of a split parameter, so both must be slices of one."""
    if isinstance(param := placed.current(), DTensor):
        moved = local_tensor(param).detach()
        if placed.split.dims:
            spec = TensorSpec(param.shape, param.dtype, Layout(mesh, *placed.split.dims))
            moved = from_local(moved, spec, axes=placed.spanned)
        placed.install(nn.Parameter(moved, param.requires_grad))


def _leave_to_others(members: list[Placed]) -> None:
    """This rank holds nothing of these parameters, but knows where FSDP puts them."""
    for placed in members:
        nothing = from_local(torch.empty(0, dtype=placed.tensor.dtype, device="meta"), placed.spec)
        placed.install(nn.Parameter(nothing, placed.tensor.requires_grad))


@torch.compiler.disable
def _reshard(model: Any, *_: object) -> None:
    model.reshard()


@torch.compiler.disable
def _allocate_for_training(unused: list[Any], *_: object) -> None:
    """FSDP keeps the tensors of its first gather, and those made under inference_mode could never train."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            for unit in unused:
                unit.unshard()
                unit.reshard()
    unused.clear()


@torch.compiler.disable
def _prepare_output(unit: nn.Module, _: object, output: Any) -> Any:
    """Runs before FSDP's own hook. That reduces nothing unless a gradient passes a tensor that it has found
    among the outputs. It does not look into objects, such as a distribution, nor at a loss in an attribute.
    """
    if not torch.is_grad_enabled():
        return output
    output = _without_views(output)
    kept = [(value, True) for value in vars(unit).values() if isinstance(value, Tensor)]
    for tensor, is_hidden in (*kept, *_tensors_within(output)):
        if tensor.grad_fn is not None:
            tensor.register_hook(_refuse_second_derivatives)
            if is_hidden:
                hook_as_output(unit, tensor)
    return output


def _refuse_second_derivatives(_: Tensor) -> None:
    if torch.is_grad_enabled():
        raise ShardingError(
            "create_graph=True cannot pass through FSDP, which frees the gathered parameters that the second "
            "backward pass would need. Use replicate= in place of fully_shard=, without param_dtype."
        )


def _without_views(output: Any) -> Any:
    """FSDP hooks a unit's output, and a view silently loses that hook when it is changed in place."""
    copies: dict[Tensor, Tensor] = {}

    def copy_view(tensor: Tensor) -> Tensor:
        if tensor.requires_grad and is_view(tensor) and tensor not in copies:
            copies[tensor] = tensor.clone()
        return copies.get(tensor, tensor)

    copied = apply_to_tensors(copy_view, output)
    return copied if copies else output


def _tensors_within(output: Any) -> Iterator[tuple[Tensor, bool]]:
    """Each with whether it is hidden from FSDP."""
    level, seen = [(output, False)], set()
    for _ in range(_DEPTH):
        level, above = [], level
        for entry, is_hidden in above:
            if isinstance(entry, Tensor):
                yield entry, is_hidden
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


@torch.compiler.disable
def _reshard_unless_training(model: nn.Module, *_: object) -> None:
    if not torch.is_grad_enabled():
        _reshard(model)
