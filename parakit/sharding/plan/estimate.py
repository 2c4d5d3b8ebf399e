"""Counts the bytes of a resolved plan, for a dry run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.spec import TensorSpec
from parakit.planning.dry_run import DryRun, Holding, Traffic
from parakit.sharding.plan.blocks import likely_parts
from parakit.sharding.plan.layers import is_table, widths
from parakit.sharding.plan.reductions import hooked_axes
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.plan.rules import LayerRule
from parakit.sharding.plan.styles import AlongAxis, Colwise, Style, Vocabulary
from parakit.tensors.trials import trial

MakeOptimizer = Callable[..., torch.optim.Optimizer]
Sent = tuple[tuple[str, ...], str, str, int]  # Axes, operation, purpose and bytes.
Steps = list[tuple[str, int]]  # The collectives of one pass: each an operation, and its elements a token.


def estimate(resolved: Resolved, optimizer: MakeOptimizer | None, tokens: int | None) -> DryRun:
    """The dry run of a resolved plan."""
    if tokens is not None and (isinstance(tokens, bool) or not isinstance(tokens, int) or tokens < 0):
        raise ShardingError(f"`tokens` is the number of rows that a rank brings a step, not {tokens!r}.")
    if optimizer is not None and not callable(optimizer):
        raise ShardingError(f"`optimizer` is a class, such as torch.optim.AdamW, or None, not {optimizer!r}.")
    sent = [row for placed in resolved.placed for row in _parameter_traffic(resolved, placed)]
    sent += _activation_traffic(resolved, tokens) if tokens is not None else ()
    totals: Counter[tuple[str, str, str]] = Counter()
    for axes, operation, purpose, size in sent:
        if real := resolved.real_axes(axes):
            totals["×".join(real), operation, purpose] += size
    name = getattr(getattr(optimizer, "func", optimizer), "__name__", "an optimizer")
    return DryRun(
        resolved.plan.mesh,
        resolved.specs(),
        tuple(_holdings(resolved, optimizer)),
        tuple(Traffic(*key, size) for key, size in sorted(totals.items()) if size),
        name if optimizer else "no optimizer",
        tokens,
        lacks_tokens=tokens is None and bool(resolved.styles),
    )


def _holdings(resolved: Resolved, optimizer: MakeOptimizer | None) -> Iterator[Holding]:
    whole = Layout(resolved.plan.mesh)

    @cache
    def state_of(spec: TensorSpec) -> list[TensorSpec]:
        state = _optimizer_state(optimizer, spec) if optimizer else []
        return [
            TensorSpec(shape, dtype, spec.layout if shape and shape == spec.shape else whole)
            for shape, dtype in state
        ]

    for placed in resolved.placed:
        module, spec = resolved.names[placed.owners[0][0]] or "(root)", placed.spec
        yield Holding(module, "parameters" if placed.is_parameter else "buffers", spec)
        if placed.is_parameter and placed.tensor.requires_grad:
            yield Holding(module, "gradients", spec)
            yield from (Holding(module, "optimizer", state) for state in state_of(spec))


def _optimizer_state(optimizer: MakeOptimizer, spec: TensorSpec) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Steps a tiny parameter whose dims all differ, and reads the real sizes into the state that it gets."""
    tiny = range(2, 2 + len(spec.shape))
    param = nn.Parameter(torch.ones(tuple(tiny), dtype=getattr(torch, spec.dtype), device="cpu"))
    param.grad = torch.ones_like(param)
    try:
        with torch.device("cpu"), trial():
            stepped = optimizer([param])
            stepped.step()
    except Exception as error:
        raise ShardingError(
            f"Cannot tell what the optimizer keeps for shape {spec.shape}, since a trial step failed: "
            f"{error}. Pass optimizer=None to leave its state out."
        ) from error
    real = dict(zip(tiny, spec.shape, strict=True))
    tensors = [value for value in stepped.state[param].values() if isinstance(value, torch.Tensor)]
    return [(tuple(real.get(size, size) for size in tensor.shape), tensor.dtype) for tensor in tensors]


def _passes(resolved: Resolved) -> Counter[nn.Module]:
    """How often each module's forward runs again during the backward pass."""
    return Counter(module for outer in resolved.recomputed for module in outer.modules())


def _itemsize(resolved: Resolved, tensor: torch.Tensor) -> int:
    """The bytes of an element as the model computes with it."""
    dtype = resolved.plan.param_dtype if tensor.is_floating_point() else None
    return (dtype or tensor.dtype).itemsize


def _parameter_traffic(resolved: Resolved, placed: Placed) -> Iterator[Sent]:
    plan, tensor = resolved.plan, placed.tensor
    if not placed.is_parameter:
        return
    piece = placed.split.local_box(tensor.shape, placed.split.mesh.ranks[0]).sizes  # None is larger.
    itemsize = _itemsize(resolved, tensor)
    if placed.unit is not None:
        count = plan.mesh.axis_size(plan.fully_shard)
        padded = -(-piece[0] // count) * count * math.prod(piece[1:])
        reduced = (
            padded * (plan.reduce_dtype.itemsize if plan.reduce_dtype else itemsize) * tensor.requires_grad
        )
        along, beside = plan.mesh.resolve(plan.fully_shard), plan.mesh.resolve(plan.replicate)
        # The root stays gathered between its forward and its backward.
        yield (
            along,
            "all_gather",
            "parameters",
            padded * itemsize * (1 if placed.unit is resolved.model else 2),
        )
        yield along, "reduce_scatter", "gradients", reduced
        yield beside, "all_reduce", "gradients", reduced // count
    if tensor.requires_grad:
        elements = math.prod(piece) if placed.unit is None else padded // count  # FSDP scatters it first.
        size = elements * ((tensor.is_floating_point() and plan.reduce_dtype) or tensor.dtype).itemsize
        yield hooked_axes(resolved, placed), "all_reduce", "gradients", size
    size = math.prod(piece) * itemsize
    for axis in reversed(placed.spanned) if placed.is_gathered else ():
        size *= plan.mesh.axis_size(axis)
        yield (axis,), "all_gather", "parameters", size
        if axis in plan.batch_axes and tensor.requires_grad:
            yield (axis,), "all_to_all", "gradients", size


def _activation_traffic(resolved: Resolved, tokens: int) -> Iterator[Sent]:
    plan, repeats = resolved.plan, _passes(resolved)
    modules = {name: module for module, name in resolved.names.items()}
    fed = set[str]()
    for module, style in resolved.styles.items():
        if is_table(module):
            yield _lookup_traffic(resolved, module, style, tokens)
        elif isinstance(style, AlongAxis):
            rule, count = resolved.layers[module], plan.mesh.axis_size(style.axis)
            if style.axis in plan.batch_axes:
                forward, backward = _own_rows_steps(module, style, count)
            elif isinstance(style, Colwise):
                row = None if rule.feeds is None else modules[rule.feeds]
                is_fused = row is not None and bool(style.parts or likely_parts(module, row))
                forward, backward = _colwise_steps(module, rule, count, is_fused, rule.feeds not in fed)
                fed.update([] if rule.feeds is None else [rule.feeds])
            else:
                inputs, outputs = widths(module)
                forward = [("all_reduce", outputs)]
                backward = [("all_gather", -(-inputs // count) * count)] if rule.takes == "whole" else []
            row_bytes = tokens * _itemsize(resolved, module.get_parameter("weight"))
            for operation, width in forward * (1 + repeats[module]) + backward:
                yield (style.axis,), operation, "activations", width * row_bytes


def _colwise_steps(
    module: nn.Module, rule: LayerRule, count: int, is_fused: bool, is_first: bool
) -> tuple[Steps, Steps]:
    inputs, outputs = widths(module)
    share = -(-outputs // count)
    exchange = [("all_to_all", share)] if is_fused else []
    is_asked_whole = rule.output is not None and not rule.output.dims
    gather = [("all_gather", share * count)] if rule.returns == "whole" or is_asked_whole else []
    # The layers that feed one Rowwise layer have one input, whose gradient is summed once.
    return exchange + gather, exchange + ([("all_reduce", inputs)] if is_first else [])


def _own_rows_steps(module: nn.Module, style: AlongAxis, count: int) -> tuple[Steps, Steps]:
    inputs, outputs = widths(module)
    if isinstance(style, Colwise):
        exchange = ("all_to_all", -(-outputs // count) * count)
        return [("all_gather", inputs * count), exchange], [("all_to_all", inputs * count), exchange]
    forward = [("all_to_all", inputs), ("all_to_all", outputs * count)]
    return forward, [("all_gather", outputs * count), ("all_to_all", -(-inputs // count) * count)]


def _lookup_traffic(
    resolved: Resolved, table: nn.Embedding | nn.EmbeddingBag, style: Style, tokens: int
) -> Sent:
    """Of a rank that brings `tokens` ids, taking one id to a bag."""
    mesh = resolved.plan.mesh
    axes = style.axes(mesh)
    vectors = tokens * table.embedding_dim * table.weight.element_size()
    if isinstance(style, Vocabulary):
        return axes, "all_reduce", "lookups", tokens * table.embedding_dim * _itemsize(resolved, table.weight)
    ids = 8 * tokens * (mesh.axis_size(axes) if isinstance(style, Colwise) else 1)
    lengths = 0 if isinstance(table, nn.Embedding) else ids
    ids_travel = mesh.axis_size([axis for axis in axes if axis in resolved.plan.batch_axes]) > 1
    return axes, "all_to_all", "lookups", ids + lengths + 2 * vectors if ids_travel else vectors
