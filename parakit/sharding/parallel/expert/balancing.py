"""Makes the auxiliary loss of a mixture of experts that of the global batch.

It is a product of two means over the tokens, so the mean of the ranks' losses is another function.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.collectives import Axis
from parakit.sharding.parallel.context.rows import RowLayout, bare_rows, summed_over_rows
from parakit.sharding.parallel.expert.listed import finish_calls
from parakit.sharding.parallel.expert.rows import rows_like
from parakit.sharding.parallel.marks import plan_of
from parakit.sharding.parallel.wrapping import wrap_forward
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.resolved import Resolved
from parakit.sharding.plan.sequences import splitting_axes
from parakit.tensors.compat.modules import outside_modes
from parakit.tensors.groups import gather_values

# What each of transformers' files with such a loss calls it.
_FUNCTION = "load_balancing_loss_func"
_USUAL_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]
# Within forward_backward: whether this rank's rows are real, or only let it take part.
_ROWS_COUNT: ContextVar[bool | None] = ContextVar("rows count", default=None)


@contextmanager
def in_step(is_real: bool) -> Iterator[None]:
    """Around a call of the model that all ranks make together."""
    token = _ROWS_COUNT.set(is_real)
    try:
        yield
    finally:
        _ROWS_COUNT.reset(token)


def batch_mean(rows: Tensor, module: nn.Module) -> Tensor:
    """The mean along dim 0 over the rows of all ranks, with its gradient. Use it in an auxiliary loss.

    `module` is any module of the model, such as `self`. If that is not sharded, this is `rows.mean(0)`.

    >>> def mean():
    ...     model = pk.shard(torch.nn.Linear(1, 1), pk.ShardingPlan(pk.Mesh(dp=2), replicate="dp"))
    ...     rows = torch.tensor([[1.0], [2.0, 6.0]][torch.distributed.get_rank()])
    ...     return pk.batch_mean(rows, model).item()
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(mean)
    [3.0, 3.0]
    """
    if not isinstance(rows, Tensor) or not isinstance(module, nn.Module):
        kinds = f"a {type(rows).__name__} and a {type(module).__name__}"
        raise ShardingError(f"batch_mean takes a tensor and then a module of the model, not {kinds}.")
    if not rows.ndim or not rows.is_floating_point():
        raise ShardingError(
            f"batch_mean needs floats with rows along dim 0, not {rows.dtype} of shape {tuple(rows.shape)}."
        )
    if (plan := plan_of(module)) is None or (axis := _batch_axis(plan)) is None:
        return rows.mean(0)
    total = edges.whole(rows.sum(0, dtype=torch.promote_types(rows.dtype, torch.float32)))
    return _mean(axis, total, total.new_full((), len(rows))).to(rows.dtype)


def _batch_axis(plan: PlanOptions) -> Axis | None:
    axes = [axis for axis in plan.batch_axes if plan.mesh.axis_size(axis) > 1]
    return Axis(plan.mesh, axes) if axes else None


@torch.compiler.disable
def _mean(axis: Axis | None, total: Tensor, count: Tensor) -> Tensor:
    """Each rank's loss has the result in it, so the gradients of all of them are summed too."""
    if axis is None:
        return total / count
    finish_calls()
    mine = torch.cat([total.flatten(), count[None]])
    summed = axis.fan_out(axis.sum(mine * 0 if _ROWS_COUNT.get() is False else mine))
    return (summed[:-1] / summed[-1]).view(total.shape)


def balance_globally(resolved: Resolved) -> None:
    """Has each transformers model within this one compute its load-balancing loss over all ranks' tokens."""
    splits_tokens = resolved.real_axes(resolved.plan.batch_axes) or any(splitting_axes(resolved.plan))
    for module in resolved.names if splits_tokens else ():
        if hasattr(type(module), "config_class") and (spaces := _namespaces(type(module))):
            wrap_forward(module, partial(_with_global_loss, spaces, resolved.plan))


@cache
def _namespaces(kind: type) -> list[dict[str, Any]]:
    """The globals in which the forward of a class, or of one of its bases, looks the loss up."""
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base)]
    return [
        forward.__globals__
        for forward in forwards
        if inspect.isfunction(forward)
        and _FUNCTION in forward.__code__.co_names
        and callable(function := forward.__globals__.get(_FUNCTION))
        and {"gate_logits", "attention_mask"} <= set(inspect.signature(function).parameters)
    ]


def _with_global_loss(
    spaces: list[dict[str, Any]], plan: PlanOptions, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled() and _ROWS_COUNT.get() is None:  # A rank may evaluate or generate alone.
        return forward(*args, **kwargs)
    before = _swap(spaces, [partial(_global_loss, space[_FUNCTION], plan) for space in spaces])
    try:
        return forward(*args, **kwargs)
    finally:
        _swap(spaces, before)


@torch.compiler.disable
def _swap(spaces: list[dict[str, Any]], functions: list[Any]) -> list[Any]:
    before = [space[_FUNCTION] for space in spaces]
    for space, function in zip(spaces, functions, strict=True):
        space[_FUNCTION] = function
    return before


@torch.compiler.disable
def _global_loss(function: Callable[..., Any], plan: PlanOptions, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(function, partial) and function.func is _global_loss:  # A model within a model.
        return function(*args, **kwargs)
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    logits, mask = call.arguments["gate_logits"], call.arguments["attention_mask"]
    if not isinstance(logits, tuple) or not logits:
        return function(*args, **kwargs)
    axis = _batch_axis(plan)
    if _is_usual(function):
        return _from_means(_mean(axis, *_sums(*call.args, plan)))
    if axis is None:
        return function(*args, **kwargs)
    # Any other formula gets all logits.
    is_real = _ROWS_COUNT.get() is not False
    sizes, masks = zip(*gather_values((len(logits[0]) * is_real, mask is not None), axis.group), strict=True)

    def gathered(x: Tensor) -> Tensor:
        return axis.gather(edges.whole(x)[: sizes[axis.index]], 0, sizes)

    call.arguments["gate_logits"] = tuple(map(gathered, logits))
    if any(masks):
        mask = logits[0].new_ones(len(logits[0])) if mask is None else mask
        call.arguments["attention_mask"] = gathered(mask.flatten().to(logits[0].device, torch.int64))[None]
    return function(*call.args, **call.kwargs)


def _sums(
    logits: tuple[Tensor, ...], _: int, top_k: int, mask: Tensor | None, plan: PlanOptions
) -> tuple[Tensor, Tensor]:
    """For each expert its tokens and its probability, summed over all layers; and the number of rows."""
    device = logits[0].device
    kept = None if mask is None else edges.whole(mask).reshape(-1, 1).to(device, torch.float32)
    sums: dict[RowLayout, list[Tensor]] = {}
    for local, layout in map(bare_rows, logits):
        chances = local.to(device).softmax(-1)
        chosen = torch.zeros_like(chances).scatter_(-1, chances.topk(top_k).indices, 1.0)
        both = torch.stack([chosen, chances]).float()
        sums.setdefault(layout, []).append(
            (both if kept is None else both * rows_like(kept, layout, plan)).sum(1)
        )
    total = torch.stack(
        [summed_over_rows(torch.stack(each).sum(0), at, plan) for at, each in sums.items()]
    ).sum(0)
    return total, total.new_full((), sum(map(len, logits))) if kept is None else kept.sum() * len(logits)


def _from_means(means: Tensor) -> Tensor:
    return (means[0] * means[1]).sum() * means.shape[1]


@cache
def _is_usual(function: Callable[..., Any]) -> bool:
    """Whether a function is the Switch Transformer's loss, for which the ranks need share only two sums."""
    if list(inspect.signature(function).parameters) != _USUAL_ARGUMENTS:
        return False
    with outside_modes(), torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        logits = tuple(torch.arange(48.0).square().sin().mul(3).view(2, 6, 4))
        masks, plan = (None, torch.tensor([[1, 1, 0], [1, 0, 0]])), PlanOptions(Mesh(rank=1))
        try:
            return all(
                torch.allclose(
                    function(logits, 4, 2, m), _from_means(torch.div(*_sums(logits, 4, 2, m, plan)))
                )
                for m in masks
            )
        except Exception:  # It takes other inputs, so it is another function.
            return False
