"""Rules for fused attention, whose operands are (batch, heads, positions, width).

With the heads or the batch split, each rank attends by itself. With the positions split there are two ways:
the ranks trade positions for heads, or each keeps its queries and gathers the keys and values. Neither keeps
what it received, so the backward pass sends it again.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.activations.layouts import Cut, Peers, Spread, bare
from parakit.sharding.parallel.activations.rules.call import Call, Rules, cut_along, require
from parakit.sharding.parallel.activations.rules.heads import HEADS, POSITIONS, HeadTrade
from parakit.sharding.parallel.activations.share import Piece, Share, map_leaves
from parakit.tensors.compat import subclasses

_MASKS = ("attn_mask", "attn_bias")
_KEYS = ("key", "value")
_LIKE_QUERIES = ("query", "out", "grad_out", "grad_out_")
_STATISTICS = "logsumexp"


def _attention(call: Call) -> Any:
    arguments = call.named()
    is_backward = "out" in arguments
    if is_backward and isinstance(statistics := arguments[_STATISTICS], Share):
        call.follow(statistics)  # They tell how the forward pass was split.
    elif is_backward:
        require(not arguments["dropout_p"] and not call.cut.peers.splits_sequence)
    require(arguments["query"].ndim == 4)
    # The kernel draws its own masks, and compiled code cannot give each rank a stream.
    require(not arguments["dropout_p"] or is_backward or not subclasses.is_tracing())
    if call.cut.dim == 0 or not call.cut.peers.splits_sequence:
        results = _apart(call, arguments)
    else:
        results = _across_positions(call, arguments)
    if is_backward or not arguments["dropout_p"]:
        return results
    return results[0], _private(results[1]), *results[2:]


def _private(statistics: Any) -> Any:
    """Without their layout, the backward pass could not draw the masks that each rank drew."""
    return statistics._replace(is_private=True) if isinstance(statistics, Piece) else statistics


def _across_positions(call: Call, arguments: dict[str, Any]) -> Any:
    peers = call.cut.peers
    if "out" in arguments:
        keeps_queries = call.cut.dim == POSITIONS
    else:
        require(isinstance(arguments["query"], Share) and arguments["query"].layout.dim == POSITIONS)
        call.follow(arguments["query"])
        has_split_mask = any(isinstance(arguments.get(name), Share) for name in _MASKS)
        has_few_heads = _TensorAxis(peers, arguments).count(arguments["query"]) < peers.size
        keeps_queries = (has_split_mask or has_few_heads) and not arguments["is_causal"]
        require(min(arguments[name].shape[POSITIONS] for name in ("query", "key")) >= peers.size)
    return (_with_all_keys if keeps_queries else _by_heads)(call, arguments, _TensorAxis(peers, arguments))


def _run(call: Call, arguments: dict[str, Any], stream: int) -> Any:
    """On one random stream, every rank's heads would get the same dropout masks."""
    if not arguments["dropout_p"] or "out" in arguments:
        return call.operation(**arguments)
    main_stream = randomness.branch_off(stream)
    try:
        return call.operation(**arguments)
    finally:
        randomness.rejoin(main_stream)


def _apart(call: Call, arguments: dict[str, Any]) -> Any:
    """Each rank has its own heads or rows. Under one cut, queries and keys have the same groups."""
    cut, dim = call.cut, call.cut.dim
    require(dim <= HEADS and (call.lead.ndim == 4 or call.lead is arguments.get(_STATISTICS)))
    call.require_all_ranks()
    size = arguments["query"].shape[dim]

    def localise(name: str, x: Any) -> Any:
        if not isinstance(x, Share | Tensor):
            return x
        if x.ndim < 3 or (name in _MASKS and (x.ndim < 4 - dim or x.shape[dim - 4] == 1)):
            return call.local(x, None)
        require(cut.fits(x.shape[dim]) and (name not in _MASKS or x.ndim == 4))
        return cut_along(x, cut)

    results = _run(call, {name: localise(name, x) for name, x in arguments.items()}, cut.peers.index)
    if "out" not in arguments:
        return map_leaves(lambda x: Piece(x, cut, size) if x.ndim >= 3 else x, Tensor, results)
    # The gradient of a learnt mask comes last. Torch has expanded that mask over the heads.
    sizes = size, *(arguments[name].shape[dim] for name in _KEYS), size
    return tuple(x if x is None else Piece(x, cut, size) for x, size in zip(results, sizes, strict=False))


class _TensorAxis:
    """Within a context axis, the tensor axis takes the same heads on every rank, however they came."""

    def __init__(self, peers: Peers, arguments: dict[str, Any]) -> None:
        inner, query = peers.inner, arguments["query"]
        divides = inner and all(arguments[name].shape[HEADS] % inner.size == 0 for name in ("query", *_KEYS))
        self.cut = Cut.even(inner, HEADS, inner.size) if inner and divides else None
        self.size = 1 if self.cut is None else self.cut.peers.size
        self.stream = peers.index * self.size + (0 if self.cut is None else self.cut.peers.index)
        local = query.local if isinstance(query, Share) else query
        layout = local.share().layout if isinstance(local, Spread) else None
        self._came_split = layout is not None and layout.peers == inner

    def count(self, x: Any) -> int:
        return x.shape[HEADS] // self.size

    def bare(self, x: Any, cut: Cut | None = None) -> Tensor:
        """This rank's heads, of its share under a cut or of the whole."""
        if isinstance(x, Share) and cut is not None and x.layout.dim == cut.dim:
            x = x.under(cut)
        else:
            x = x.layout.join(x.local, x.shape) if isinstance(x, Share) else x
            x = x if cut is None else cut.take(x)
        return bare(x, self.cut)

    def mask(self, x: Any, cut: Cut | None = None) -> Tensor:
        """As `bare`, for a mask, whose dims may be missing or broadcast."""
        if isinstance(x, Share) and (x.ndim < 4 or x.layout != cut):
            x = x.layout.join(x.local, x.shape)
        if isinstance(x, Share):
            local = x.local
        else:
            local = x[(None,) * (4 - x.ndim)]
            local = local if cut is None or local.shape[POSITIONS] == 1 else cut.take(local)
        return bare(local, self.cut if local.shape[HEADS] > 1 else None)

    def piece(self, local: Tensor, cut: Cut, size: int) -> Piece:
        """A result from this rank's heads."""
        if self.cut is None:
            return Piece(local, cut, size)
        shape = (local.shape[0], local.shape[HEADS] * self.size, *local.shape[2:])
        if not local.numel():
            return Piece(local.new_empty(shape), cut, size)
        inner = Piece(local, self.cut, shape[HEADS]) if self._came_split else self.cut.join(local, shape)
        return Piece(inner, cut, size)


def _sequence_cut(peers: Peers, x: Any) -> Cut:
    return Cut.even(peers, POSITIONS, x.shape[POSITIONS])


def _by_heads(call: Call, arguments: dict[str, Any], inner: _TensorAxis) -> Any:
    """One all-to-all gives each rank all positions of some heads, and another takes the results back."""
    peers, query, key = call.cut.peers, arguments["query"], arguments["key"]
    trade = HeadTrade(peers, inner.count(query), inner.count(key))
    heads = trade.cut.at(HEADS, inner.size)  # Of all heads, before the tensor axis takes its own.
    names = [name for name in (*_LIKE_QUERIES, *_KEYS) if name in arguments]
    shares = [inner.bare(arguments[name], _sequence_cut(peers, arguments[name])) for name in names]
    lengths = [arguments[name].shape[POSITIONS] for name in names]
    own = dict(zip(names, trade.to_heads(shares, lengths, [name in _KEYS for name in names]), strict=True))
    del shares
    for name in _MASKS:
        if arguments.get(name) is not None:
            mask = inner.mask(arguments[name])
            own[name] = mask if mask.shape[HEADS] == 1 else trade.cut.take(mask)
    is_backward, is_idle = "out" in arguments, not trade.cut.held[peers.index]
    if is_backward:
        own[_STATISTICS] = inner.bare(arguments[_STATISTICS], heads)
    if is_idle:
        own = {name: _with_one_head(x) for name, x in own.items()}
    results = list(_run(call, {**arguments, **own}, inner.stream))
    del own
    if is_idle:
        results = [x[:, :0] if isinstance(x, Tensor) and x.ndim >= 3 else x for x in results]

    models = [query, key, arguments["value"]] if is_backward else [query]
    # A gradient that nobody asked for may be missing.
    sent = [index for index in range(len(models)) if results[index] is not None]
    lengths = [models[index].shape[POSITIONS] for index in sent]
    shares = trade.to_positions([results[index] for index in sent], lengths, [index > 0 for index in sent])
    for index, x in enumerate(results):
        if index in sent:
            cut, length = _sequence_cut(peers, models[index]), models[index].shape[POSITIONS]
            results[index] = inner.piece(shares[sent.index(index)], cut, length)
        elif isinstance(x, Tensor) and x.ndim >= 3:
            results[index] = inner.piece(x, heads, query.shape[HEADS])
    return tuple(results)


def _with_one_head(x: Tensor) -> Tensor:
    """Kernels refuse to run on no heads, and only a run tells what else they return."""
    return x if x.shape[HEADS] else x.new_zeros(x.shape[0], 1, *x.shape[2:])


def _with_all_keys(call: Call, arguments: dict[str, Any], inner: _TensorAxis) -> Any:
    """A rank needs only its own rows of the mask. The gradients of keys and values are reduce-scattered."""
    peers, query = call.cut.peers, arguments["query"]
    rows, length = _sequence_cut(peers, query), query.shape[POSITIONS]
    own = {
        name: inner.bare(arguments[name], rows) for name in (*_LIKE_QUERIES, _STATISTICS) if name in arguments
    }
    own |= {name: inner.mask(arguments[name], rows) for name in _MASKS if arguments.get(name) is not None}
    columns, count = _sequence_cut(peers, arguments["key"]), arguments["key"].shape[POSITIONS]
    own |= {name: columns.join(inner.bare(arguments[name], columns), arguments[name].shape) for name in _KEYS}
    is_backward, mine = "out" in arguments, rows.local_size(length)
    if is_backward and "efficient" in subclasses.name_of(call.operation) and torch.version.hip is None:
        own[_STATISTICS] = F.pad(own[_STATISTICS], (0, -mine % 32))  # As that kernel returned them.
    results = list(_run(call, {**arguments, **own}, inner.stream))
    del own
    for index, x in enumerate(results):
        if isinstance(x, Tensor) and is_backward and index in (1, 2):
            results[index] = inner.piece(columns.take_sum(x), columns, count)
        elif isinstance(x, Tensor) and x.ndim >= 3:
            results[index] = inner.piece(x.narrow(POSITIONS, 0, mine), rows, length)
    return tuple(results)


RULES: Rules = {
    f"_scaled_dot_product_{kernel}{direction}": _attention
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for direction in ("", "_backward")
}
