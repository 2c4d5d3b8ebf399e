"""Reduces gradients over the batch axes, where FSDP and the split layers do not."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parakit.sharding.parallel.collectives import Axis
from parakit.sharding.parallel.data.sparse import sum_sparse
from parakit.sharding.parallel.data.usage import Usage
from parakit.sharding.parallel.marks import mark
from parakit.sharding.parallel.pieces import laid_out_like
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.stale import mark_gathered, trained_parameter
from parakit.tensors.compat.dtensor import local_tensor

_ATTRIBUTE = "_parakit_reduced"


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
    for unit, members in resolved.parameters_by_unit().items():
        reducers = [
            Reducer(resolved, placed, usage, indices[placed])
            for placed in members
            if (placed.tensor.is_floating_point() or placed.tensor.is_complex())
            and (unit is not None or resolved.hooked_axes(placed) or resolved.hook_scale(placed) != 1)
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
        self._scale = resolved.hook_scale(placed)
        # A penalty on an FSDP parameter reaches it directly, and is the same on every rank.
        is_summed = placed.unit is not None and plan.grad_reduce == "sum"
        self._direct_scale = plan.mesh.axis_size(plan.batch_axes) if is_summed else 1
        self._is_removed = False

    def attach(self) -> None:
        """Hooks the tensor that is in the parameter's place now, frozen or not."""
        param = self.placed.current()
        if _hook_once(param, self._reduce) and self._direct_scale != 1:
            _hook_once(trained_parameter(param), partial(torch.mul, other=self._direct_scale))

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
        if self._axis is not None and local.is_sparse:
            return sum_sparse(self.placed.current(), local, self._axis.group)
        if self._axis is not None:
            local = local.contiguous()
            dist.all_reduce(local, group=self._axis.group)
        return laid_out_like(grad, local)


def _hook_once(param: Tensor, hook: Callable[[Any], Any]) -> bool:
    """Returns whether this was the first time."""
    if _ATTRIBUTE in vars(param) or param.is_inference():
        return False
    is_trained = param.requires_grad
    vars(param)[_ATTRIBUTE] = True
    param.requires_grad_().register_hook(hook)
    param.requires_grad_(is_trained)
    return True


@torch.compiler.disable
def _attach(reducers: list[Reducer], gathered: list[Placed], unit: nn.Module, *_: object) -> None:
    for placed in gathered:
        mark_gathered(placed.current(), placed.name, unit)
    for reducer in reducers:
        reducer.attach()
