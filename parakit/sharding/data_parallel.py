"""Reduces gradients over the batch axes: through FSDP where it can, and through hooks elsewhere."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from parakit.sharding.collectives import Axis
from parakit.sharding.marks import mark
from parakit.sharding.pieces import laid_out_like
from parakit.sharding.resolved import Placed, Resolved
from parakit.sharding.stale import mark_gathered
from parakit.sharding.usage import Usage
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.compat.fsdp import is_view, replicate_unit
from parakit.tensors.groups import device_mesh
from parakit.tensors.nested import apply_to_tensors

_ATTRIBUTE = "_parakit_reduced"


def apply_fsdp(resolved: Resolved) -> None:
    """Makes the plan's units FSDP modules."""
    plan, model = resolved.plan, resolved.model
    options: dict[str, Any] = {
        "mesh": device_mesh(plan.mesh, plan.data_axes),
        "mp_policy": MixedPrecisionPolicy(plan.param_dtype, plan.reduce_dtype),
    }
    members = _members(resolved)
    # Parents first, with the parameters looked up afresh: in the other order, ties are silently lost.
    for unit in resolved.units:
        unit.register_forward_hook(_without_views)
        others = set(unit.parameters()) - {placed.current() for placed in members[unit]}
        (fully_shard if plan.fully_shard else replicate_unit)(unit, ignored_params=others, **options)
    # FSDP keeps the root gathered from its forward to its backward. If no backward comes, those copies
    # would show in parameters(), and would hide later updates from the next forward.
    model.register_forward_pre_hook(_reshard, prepend=True)
    model.register_forward_hook(_reshard_unless_training)


def reduce_gradients(resolved: Resolved) -> None:
    """Adds the reductions that FSDP and the split layers leave undone."""
    plan, model = resolved.plan, resolved.model
    indices = {subject: index for index, subject in enumerate([*resolved.placed, *resolved.units])}
    usage = None
    if batch := resolved.real_axes(plan.batch_axes):
        names = [placed.name for placed in resolved.placed] + [
            resolved.names[unit] for unit in resolved.units
        ]
        usage = Usage(Axis(plan.mesh, batch), names)
        model.register_forward_pre_hook(torch.compiler.disable(usage.start), prepend=True)
    for unit, members in _members(resolved).items():
        reducers = [
            Reducer(resolved, placed, usage, indices[placed])
            for placed in members
            if (placed.tensor.is_floating_point() or placed.tensor.is_complex())
            and (unit is not None or resolved.hooked_axes(placed))
        ]
        if unit is not None:
            unit.register_forward_pre_hook(partial(_attach, reducers, members))
            if usage is not None and plan.fully_shard:
                unit.register_forward_pre_hook(
                    torch.compiler.disable(partial(usage.note_call, indices[unit]))
                )
        elif reducers:
            _attach(reducers, [], model)
            # Converting a model, or loading with assign=True, makes new parameters that have no hooks.
            model.register_forward_pre_hook(partial(_attach, reducers, []))
            for reducer in reducers:
                for module, attribute in reducer.placed.owners:
                    mark(module, plan).hooks[attribute] = reducer


class Reducer:
    """Reduces each gradient of one parameter as it arrives, before it accumulates."""

    def __init__(self, resolved: Resolved, placed: Placed, usage: Usage | None, index: int) -> None:
        plan, axes = resolved.plan, resolved.hooked_axes(placed)
        self.placed, self._usage, self._index = placed, usage, index
        self._axis = Axis(plan.mesh, axes) if axes else None
        self._scale = resolved.grad_scale(axes)
        if placed.unit is not None and plan.grad_reduce == "sum":  # FSDP takes the mean.
            self._scale *= plan.mesh.axis_size([axis for axis in plan.data_axes if axis in plan.batch_axes])
        self._is_removed = False

    def attach(self) -> None:
        """Hooks the tensor that is in the parameter's place now, frozen or not."""
        param = self.placed.current()
        if _ATTRIBUTE not in vars(param) and not param.is_inference():
            is_trained = param.requires_grad
            vars(param)[_ATTRIBUTE] = True
            param.requires_grad_().register_hook(self._reduce)
            param.requires_grad_(is_trained)

    def remove(self) -> None:
        """Leaves the gradient as it is from now on."""
        self._is_removed = True

    def _reduce(self, grad: Tensor | None) -> Tensor | None:
        if self._is_removed or grad is None:
            return None
        if self._usage is not None:
            self._usage.note_gradient(self._index, has_own_collective=self._axis is not None)
        if self._axis is None and self._scale == 1:
            return None
        local = local_tensor(grad) * self._scale
        if self._axis is not None:
            local = local.coalesce() if local.is_sparse else local.contiguous()
            dist.all_reduce(local, group=self._axis.group)
        return laid_out_like(grad, local)


def _members(resolved: Resolved) -> dict[nn.Module | None, list[Placed]]:
    """The parameters of each unit, and under None those of no unit."""
    members: dict[nn.Module | None, list[Placed]] = {unit: [] for unit in (None, *resolved.units)}
    for placed in resolved.placed:
        if placed.is_parameter:
            members[placed.unit].append(placed)
    return members


@torch.compiler.disable
def _attach(reducers: list[Reducer], gathered: list[Placed], unit: nn.Module, *_: object) -> None:
    for placed in gathered:
        mark_gathered(placed.current(), placed.name, unit)
    for reducer in reducers:
        reducer.attach()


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


def _reshard_unless_training(model: nn.Module, *_: object) -> None:
    if not torch.is_grad_enabled():
        _reshard(model)
