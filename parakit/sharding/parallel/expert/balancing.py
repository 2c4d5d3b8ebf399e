"""Makes the load-balancing loss of a transformers model that of the global batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.context.rows import RowLayout, bare_rows, summed_over_rows
from parakit.sharding.parallel.expert.exchange import send_rows
from parakit.sharding.parallel.expert.means import global_mean, means_for, running_step
from parakit.sharding.parallel.expert.rows import rows_like
from parakit.sharding.parallel.marks import plan_of
from parakit.sharding.parallel.wrapping import wrap_forward
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.resolved import Resolved
from parakit.tensors.compat.modules import outside_modes
from parakit.tensors.groups import gather_values

# What each of transformers' files with such a loss calls it.
_FUNCTION = "load_balancing_loss_func"
_USUAL_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]
_NO_PLAN = PlanOptions(Mesh(rank=1))


def balance_globally(resolved: Resolved) -> None:
    """Has each transformers model within this one compute its load-balancing loss over all ranks' tokens."""
    for module in resolved.names:
        if spaces := _namespaces_of(module):
            wrap_forward(module, partial(_with_global_loss, spaces, resolved.plan))


@contextmanager
def balancing_unplanned(model: nn.Module) -> Iterator[None]:
    """The same within a step, for a model that is plain, or that torch itself has sharded."""
    with ExitStack() as stack:
        for module in model.modules():
            if (spaces := _namespaces_of(module)) and plan_of(module) is None:
                stack.callback(_swap, spaces, _swap_in(spaces, _NO_PLAN))
        yield


def _namespaces_of(module: nn.Module) -> list[dict[str, Any]]:
    kind: type = type(module)
    return _namespaces(kind)


@lru_cache(1024)  # Bounded, since FSDP and peft make classes as they go.
def _namespaces(kind: type) -> list[dict[str, Any]]:
    """The globals in which the forward of a class, or of one of its bases, looks the loss up."""
    if not hasattr(kind, "config_class"):
        return []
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
    if not torch.is_grad_enabled() and running_step() is None:  # A rank may evaluate or generate alone.
        return forward(*args, **kwargs)
    before = _swap_in(spaces, plan)
    try:
        return forward(*args, **kwargs)
    finally:
        _swap(spaces, before)


@torch.compiler.disable
def _swap_in(spaces: list[dict[str, Any]], plan: PlanOptions) -> list[Any]:
    """Returns the functions that were there. Around a model within a model, those are ours already."""
    found = [space[_FUNCTION] for space in spaces]
    plain = [f.args[0] if isinstance(f, partial) and f.func is _global_loss else f for f in found]
    return _swap(spaces, [partial(_global_loss, function, plan) for function in plain])


@torch.compiler.disable
def _swap(spaces: list[dict[str, Any]], functions: list[Any]) -> list[Any]:
    before = [space[_FUNCTION] for space in spaces]
    for space, function in zip(spaces, functions, strict=True):
        space[_FUNCTION] = function
    return before


@torch.compiler.disable
def _global_loss(function: Callable[..., Any], plan: PlanOptions, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    logits, mask = call.arguments["gate_logits"], call.arguments["attention_mask"]
    if not isinstance(logits, tuple) or not logits:
        return function(*args, **kwargs)
    if _is_usual(function):
        return _from_means(global_mean(*_sums(logits, call.arguments["top_k"], mask, plan), function, plan))
    # Any other formula gets all logits.
    step = means_for(plan)
    if step.parts > 1:
        raise ShardingError(
            f"The auxiliary loss in {function.__module__} needs the router logits of the whole batch at "
            "once, so it cannot run in microbatches. Use microbatches=1, or output_router_logits=False."
        )
    if (group := step.group) is None:
        return function(*args, **kwargs)
    count = len(logits[0]) * step.is_real
    sizes, masks = zip(*gather_values((count, mask is not None), group), strict=True)

    def gathered(x: Tensor) -> Tensor:
        copies = torch.cat([edges.whole(x)[:count]] * len(sizes))
        return send_rows(group, [count] * len(sizes), list(sizes), copies)[0]

    call.arguments["gate_logits"] = tuple(map(gathered, logits))
    if any(masks):
        mask = logits[0].new_ones(len(logits[0])) if mask is None else mask
        call.arguments["attention_mask"] = gathered(mask.flatten().to(logits[0].device, torch.int64))[None]
    return function(*call.args, **call.kwargs)


def _sums(
    logits: tuple[Tensor, ...], top_k: int, mask: Tensor | None, plan: PlanOptions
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
        masks = (None, torch.tensor([[1, 1, 0], [1, 0, 0]]))
        try:
            return all(
                torch.allclose(
                    function(logits, 4, 2, m), _from_means(torch.div(*_sums(logits, 2, m, _NO_PLAN)))
                )
                for m in masks
            )
        except Exception:  # It takes other inputs, so it is another function.
            return False
