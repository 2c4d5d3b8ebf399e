"""Reduces a plan's gradients over its batch axes, where FSDP and the split layers do not."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.sharding.parallel.activations.tensor import keep_gradient_plain
from parakit.sharding.parallel.data.buckets import Member
from parakit.sharding.parallel.data.reducer import Reducer
from parakit.sharding.parallel.data.usage import Usage
from parakit.sharding.plan.experts import listed_experts
from parakit.sharding.plan.reductions import hooked_axes, mean_scale
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.stale import mark_gathered
from parakit.tensors.compat.autograd import hook_accumulation
from parakit.tensors.groups import current_rank, process_group

_HOOKED = "_parakit_noted"


def reduce_gradients(resolved: Resolved) -> None:
    """Adds the reductions that FSDP and the split layers leave undone."""
    plan, model = resolved.plan, resolved.model
    experts = listed_experts(model, resolved.styles)
    if resolved.units:
        _watch_units(resolved, experts)
    if plan.styles:
        for placed in resolved.placed:
            _keep_plain(placed.current())
    # A list's expert is reduced among its own ranks, which use other experts than the rest.
    in_experts = {module for expert in experts for module in expert.modules()}
    members: dict[tuple[str, ...], list[Member]] = {} if resolved.units or not plan.data_axes else {(): []}
    for placed in filter(_can_train, resolved.placed):
        apart = placed.spanned if placed.owners[0][0] in in_experts else ()
        if not apart or current_rank() in placed.layout.mesh:
            member = _member(resolved, placed)
            if member.group is not None or member.scale != 1:
                members.setdefault(apart, []).append(member)
    reducers = [_reducer(resolved, members[apart], apart) for apart in sorted(members)]
    if reducers and not resolved.units:
        vars(model).update(
            no_sync=partial(_no_sync, reducers), set_requires_gradient_sync=partial(_set_syncing, reducers)
        )


def _reducer(resolved: Resolved, members: list[Member], apart: tuple[str, ...]) -> Reducer:
    plan, model = resolved.plan, resolved.model
    sharing = resolved.real_axes(_in_order(resolved, {*plan.batch_axes, *plan.data_axes}))
    is_alone = not resolved.units and all(
        set(placed.spanned).isdisjoint(sharing) for placed in resolved.placed
    )
    axes = [axis for axis in sharing if axis not in apart]
    group = process_group(plan.mesh, axes) if axes else None
    reducer = Reducer(model, members, group, overlap=is_alone, dtype=plan.reduce_dtype)
    model.register_forward_pre_hook(reducer.attach)
    model.register_forward_hook(reducer.watch_output)
    return reducer


@contextmanager
def _no_sync(reducers: list[Reducer]) -> Iterator[None]:
    with ExitStack() as stack:
        for reducer in reducers:
            stack.enter_context(reducer.no_sync())
        yield


def _set_syncing(reducers: list[Reducer], requires_gradient_sync: bool, *, recurse: bool = True) -> None:
    for reducer in reducers:
        reducer.set_syncing(requires_gradient_sync)


def _keep_plain(param: Tensor) -> None:
    """A custom function can hand a split gradient to a parameter that no operation on a split tensor met."""
    if param.requires_grad and not isinstance(param, DTensor):
        keep_gradient_plain(param)


def _member(resolved: Resolved, placed: Placed) -> Member:
    plan, axes = resolved.plan, set(hooked_axes(resolved, placed))
    if placed.unit is None:
        axes.update(set(plan.data_axes).difference(placed.spanned))
        scale = mean_scale(resolved, placed)
    else:  # Only a penalty reaches an FSDP parameter directly, and it is the same on every rank.
        scale = plan.mesh.axis_size(plan.batch_axes) if plan.grad_reduce == "sum" else 1
    real = resolved.real_axes(_in_order(resolved, axes))
    return Member(placed.name, list(placed.owners), process_group(plan.mesh, real) if real else None, scale)


def _in_order(resolved: Resolved, axes: set[str]) -> tuple[str, ...]:
    return tuple(axis for axis in resolved.plan.mesh.axis_names if axis in axes)


def _can_train(placed: Placed) -> bool:
    return placed.is_parameter and (placed.tensor.is_floating_point() or placed.tensor.is_complex())


def _watch_units(resolved: Resolved, experts: set[nn.Module]) -> None:
    plan, usage = resolved.plan, None
    indices = {subject: index for index, subject in enumerate([*resolved.placed, *resolved.units])}
    if batch := resolved.real_axes(_in_order(resolved, {*plan.batch_axes, *plan.mesh.resolve(plan.context)})):
        names = [placed.name for placed in resolved.placed] + [
            resolved.names[unit] for unit in resolved.units
        ]
        usage = Usage(process_group(plan.mesh, batch), names)
        resolved.model.register_forward_pre_hook(usage.start, prepend=True)
    for unit, members in resolved.parameters_by_unit().items():
        if unit is not None and unit not in experts:
            hooks = {p: partial(_on_gradient, usage, indices[p], mean_scale(resolved, p)) for p in members}
            unit.register_forward_pre_hook(
                partial(
                    _on_call, usage if plan.fully_shard else None, indices[unit], hooks, bool(plan.styles)
                )
            )


@torch.compiler.disable
def _on_call(
    usage: Usage | None,
    index: int,
    hooks: dict[Placed, partial[Tensor | None]],
    is_split: bool,
    unit: nn.Module,
    *_: object,
) -> None:
    """Runs after FSDP has put its gathered copies in the parameters' places."""
    if usage is not None:
        usage.note_call(index)
    for placed, hook in hooks.items():
        if _HOOKED not in vars(param := placed.current()):
            vars(param)[_HOOKED] = True
            mark_gathered(param, placed.name, unit)
            if is_split:
                _keep_plain(param)
            if _can_train(placed):
                hook_accumulation(param, hook)


def _on_gradient(usage: Usage | None, index: int, scale: int, grad: Tensor | None) -> Tensor | None:
    if usage is not None and grad is not None:
        usage.note_gradient(index)
    return None if grad is None or scale == 1 else grad * scale
