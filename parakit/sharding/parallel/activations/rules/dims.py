"""Rules for operations that work along some dims and leave the others alone."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from parakit.sharding.parallel.activations.layouts import Cut
from parakit.sharding.parallel.activations.rules.call import Call, Rules, cut_along, named, require
from parakit.sharding.parallel.activations.rules.views import bounds, takes_from_each_unit
from parakit.sharding.parallel.activations.share import Piece, Share, leaves


def worked_dims(call: Call) -> list[int]:
    """The dims that the call names. Naming none means all."""
    arguments, ndim = call.named(), call.lead.ndim
    given = arguments.get("dim", arguments.get("dims"))
    dims = [given] if isinstance(given, int) else given or range(ndim)
    require(all(-ndim <= dim < ndim for dim in dims))
    return [dim % ndim for dim in dims]


def along_others(call: Call, dims: list[int] | None = None) -> Any:
    """Operands with as many dims as the lead are cut alike; others, such as an index, are whole."""
    dims, dim, ndim = worked_dims(call) if dims is None else dims, call.cut.dim, call.lead.ndim
    require(dim not in dims)
    call.require_all_ranks()
    results = call.run(lambda x: call.local(x, dim if x.ndim == ndim else None))
    are_kept = leaves(Tensor, [results])[0].ndim == ndim
    return call.pieces(results, dim if are_kept else dim - sum(other < dim for other in dims))


def _sum(call: Call, *, is_mean: bool = False) -> Any:
    dims, x, arguments = worked_dims(call), call.lead, call.named()
    if call.cut.dim not in dims:
        return along_others(call, dims)
    dtype = arguments["dtype"] or x.local.dtype
    if call.puts_sums_off() and dtype.is_floating_point and not is_mean:
        return call.summed(x.local.sum(dims, arguments.get("keepdim", False), dtype=dtype))
    require(dtype.is_floating_point or not (is_mean or dtype.is_complex or arguments["dtype"]))
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    total = call.cut.peers.reduced(x.local.sum(dims, arguments.get("keepdim", False), dtype=wide))
    if is_mean:
        total = total / math.prod(x.shape[dim] for dim in dims)
    return total.to(dtype) if dtype.is_floating_point else total


def _last_dims(call: Call, count: int) -> list[int]:
    return list(range(call.lead.ndim - count, call.lead.ndim))


def _norm(call: Call) -> Any:
    return along_others(call, _last_dims(call, len(call.named()["normalized_shape"])))


def _norm_backward(call: Call) -> Any:
    """Each rank has its own part of the gradients of the weight and the bias."""
    grad, *shared = _norm(call)
    return grad, *(None if part is None else call.summed(part.local) for part in shared)


def _index(call: Call) -> Any:
    """With one tensor of positions, along a dim that is whole."""
    x, indices = call.args
    used = [dim for dim, index in enumerate(indices) if index is not None]
    require(isinstance(x, Share) and len(call.operands()) == 2 and used != [call.cut.dim])
    index = indices[used[0]]
    require(isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64))
    call.require_all_ranks()
    shift = index.ndim - 1 if used[0] < call.cut.dim else 0
    return call.pieces(call.operation(x.local, indices), call.cut.dim + shift)


def _cat(call: Call) -> Any:
    cut, ndim, (dim,) = call.cut, call.lead.ndim, worked_dims(call)
    # A key-value cache starts from a tensor of shape (0,), which torch lets pass.
    tensors = [x for x in call.args[0] if x.ndim != 1 or x.shape[0] != 0]
    require(all(x.ndim == ndim for x in tensors))
    empty = [x for x in call.args[0] if x.ndim == 1 and x.shape[0] == 0]
    if dim != cut.dim:
        return call.pieces(torch.cat([*empty, *(call.local(x, cut.dim) for x in tensors)], dim), cut.dim)
    tensors = [x for x in tensors if x.shape[dim] != 0]
    # A key-value cache would grow on the first rank alone.
    require(not cut.peers.splits_sequence or all(x.shape[dim] >= cut.peers.size for x in tensors))
    cuts = [x.layout if isinstance(x, Share) else Cut.chunks(cut.peers, dim, [x.shape[dim]]) for x in tensors]
    require(all(own.dim == dim for own in cuts))
    parts = [part for x, own in zip(tensors, cuts, strict=True) for part in own.spelled_out(x.shape[dim])]
    local = torch.cat([*empty, *map(cut_along, tensors, cuts)], dim)
    return Piece(local, Cut.of(cut.peers, dim, parts), sum(x.shape[dim] for x in tensors))


def _stack(call: Call) -> Any:
    dim = call.cut.dim
    require(all(x.ndim == call.lead.ndim for x in call.args[0]))
    local = call.run(lambda x: call.local(x, dim))
    return call.pieces(local, dim + (call.named()["dim"] % local.ndim <= dim))


def _repeat(call: Call) -> Any:
    x, counts = call.args
    dim = call.cut.dim + len(counts) - x.ndim
    require(dim >= call.cut.dim and counts[dim] > 0)
    return Piece(
        x.local.repeat(counts), call.cut.at(dim, call.cut.repeats * counts[dim]), call.size * counts[dim]
    )


def _select_backward(call: Call) -> Any:
    grad, shape, dim, index = call.args
    at, local_shape = call.cut.dim + (dim % len(shape) <= call.cut.dim), list(shape)
    local_shape[at] = grad.local.shape[call.cut.dim]
    return call.pieces(call.operation(grad.local, local_shape, dim, index), at)


def _slice_backward(call: Call) -> Any:
    grad, shape, dim, start, end, step = call.args
    cut, size, local_shape = call.cut, shape[call.cut.dim], list(shape)
    if dim % len(shape) == cut.dim:
        low, high = bounds(size, start, end)
        if step == 1 and cut.peers.splits_sequence:
            cut = Cut.even(cut.peers, cut.dim, size)
            sliced, start = cut.within(size, low, high)
            grad = grad._replace(local=grad.under(sliced))
            end = start + grad.local.shape[dim]
        elif step == 1 and high - low != size:
            before, after = (_chunked(cut, width) for width in (low, size - high))
            start = sum(part[cut.peers.index] for part in before)
            end = start + grad.local.shape[dim]
            cut = Cut.of(cut.peers, cut.dim, before + cut.spelled_out(call.size) + after)
        else:
            require(takes_from_each_unit(cut, size, low, high, step))
            start, end = low, cut.local_size(size)
    local_shape[cut.dim] = cut.local_size(size)
    return Piece(call.operation(grad.local, local_shape, dim, start, end, step), cut, size)


def _whole_extreme(reduction: str, call: Call) -> Tensor:
    """Whether any or all elements are true, as when a model looks for infinities."""
    call.require_all_ranks()
    found = call.operation(call.lead.local)
    return call.cut.peers.reduced(found.to(torch.uint8), reduction).to(found.dtype)


def _lookup(call: Call) -> Any:
    table, ids = call.args[:2]
    require(isinstance(table, Tensor))
    return call.pieces(call.operation(table, ids.local, *call.args[2:]), call.cut.dim)


def _lookup_backward(call: Call) -> Any:
    grad, ids, rows, padding, is_scaled_by_frequency = call.args
    dim = call.cut.dim
    require(dim < ids.ndim and not is_scaled_by_frequency)
    return call.summed(call.operation(call.local(grad, dim), call.local(ids, dim), rows, padding, False))


def _chunked(cut: Cut, width: int) -> list[tuple[int, ...]]:
    return Cut.chunks(cut.peers, cut.dim, [width]).spelled_out(width) if width != 0 else []


RULES: Rules = {
    **named(
        "amax amin max.dim min.dim argmax argmin prod.dim_int any.dim all.dim var.correction std.correction "
        "var_mean.correction linalg_vector_norm cumsum cumprod sort topk flip roll index_select "
        "glu glu_backward _safe_softmax scatter scatter_ scatter_add scatter_add_",
        along_others,
    ),
    "any.default": lambda call: _whole_extreme("max", call),
    "all.default": lambda call: _whole_extreme("min", call),
    "embedding": _lookup,
    "embedding_dense_backward": _lookup_backward,
    "sum": _sum,
    "mean": lambda call: _sum(call, is_mean=True),
    **named("tril triu", lambda call: along_others(call, _last_dims(call, 2))),
    "constant_pad_nd": lambda call: along_others(call, _last_dims(call, len(call.args[1]) // 2)),
    **named("native_layer_norm _fused_rms_norm", _norm),
    **named("native_layer_norm_backward _fused_rms_norm_backward", _norm_backward),
    "index.Tensor": _index,
    "cat": _cat,
    "stack": _stack,
    "repeat": _repeat,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
}
