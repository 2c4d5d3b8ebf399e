"""Over which axes each parameter's gradient is reduced, by whom, and with what factor."""

from __future__ import annotations

from parakit.sharding.plan.layers import is_table
from parakit.sharding.plan.resolved import Placed, Resolved


def hooked_axes(resolved: Resolved, placed: Placed) -> tuple[str, ...]:
    """The batch axes over which neither FSDP nor the parameter's own layer reduces its gradient."""
    covered = (*placed.spanned, *(resolved.plan.data_axes if placed.unit is not None else ()))
    return resolved.real_axes(tuple(axis for axis in resolved.plan.batch_axes if axis not in covered))


def layer_scale(resolved: Resolved, placed: Placed) -> float:
    """What a parameter's own layer multiplies by, once it has summed the gradient over its batch axes.

    It takes the mean, and a hook turns that into a sum, so that a penalty on the parameter is counted
    as that on any other. A table's gradient is too large for another pass over it. Along the context axis
    it is always the mean.
    """
    if resolved.plan.grad_reduce == "sum" and any(is_table(module) for module, _ in placed.owners):
        return 1.0
    context = resolved.plan.context if resolved.plan.context in placed.spanned else None
    return 1 / (_batch_size(resolved, placed.spanned) * resolved.plan.mesh.axis_size(context))


def hook_scale(resolved: Resolved, placed: Placed) -> float:
    """What the gradient's hook multiplies by, for the plan's mean or sum."""
    if resolved.plan.grad_reduce == "mean":
        return 1 / _batch_size(resolved, hooked_axes(resolved, placed))
    averaged = resolved.plan.data_axes if placed.unit is not None else ()
    return _batch_size(resolved, (*averaged, *(placed.spanned if layer_scale(resolved, placed) != 1 else ())))


def mean_scale(resolved: Resolved, placed: Placed) -> int:
    """What turns the mean over the ranks into what the plan asks for."""
    return round(hook_scale(resolved, placed) * resolved.plan.mesh.axis_size(hooked_axes(resolved, placed)))


def _batch_size(resolved: Resolved, axes: tuple[str, ...]) -> int:
    return resolved.plan.mesh.axis_size([axis for axis in resolved.plan.batch_axes if axis in axes])
