"""Rules for matrix products and for fused attention."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.activations.rules.call import Call, Rules, cut_along, named, require
from parakit.sharding.parallel.activations.share import Piece, Share, map_leaves

_HEADS = 1
_MASKS = ("attn_mask", "attn_bias")


def _product(first: str, second: str, result: str, call: Call) -> Any:
    """The dims of the factors and of the result have letters, as in einsum."""
    *added, a, b = call.args
    require(isinstance(a, Share) or isinstance(b, Share))
    require((a.ndim, b.ndim) == (len(first), len(second)))
    call.follow(a if isinstance(a, Share) else b)
    letter = (first if isinstance(a, Share) else second)[call.cut.dim]
    dim = result.find(letter)
    require(dim >= 0 or not added)
    added = [call.local(x, dim + x.ndim - len(result), broadcasts=True) for x in added]
    factors = call.local(a, first.find(letter)), call.local(b, second.find(letter))
    local = call.operation(*added, *factors, **call.kwargs)
    return call.pieces(local, dim) if dim >= 0 else call.cut.peers.reduced(local)


def _attention(call: Call) -> Any:
    """Each rank attends with its own heads. Under one cut, queries and keys have the same groups."""
    arguments, cut = call.named(), call.cut
    require(cut.dim == _HEADS and call.lead.ndim == 4)
    call.require_all_ranks()
    heads = arguments["query"].shape[_HEADS]

    def localise(name: str, x: Any) -> Any:
        if not isinstance(x, Share | Tensor):
            return x
        if x.ndim < 3 or (name in _MASKS and x.shape[-3] == 1):
            return call.local(x, None)
        require(cut.fits(x.shape[_HEADS]) and (name not in _MASKS or x.ndim == 4))
        return cut_along(x, cut)

    run = partial(call.operation, **{name: localise(name, x) for name, x in arguments.items()})
    if arguments["dropout_p"] and "out" not in arguments:
        # The kernel draws its own masks, and on one stream every rank's heads would get the same.
        require(type(call.lead.local) is Tensor)  # Compiled code cannot change streams.
        main_stream = randomness.branch_off(cut.peers.index)
        try:
            results = run()
        finally:
            randomness.rejoin(main_stream)
    else:
        results = run()
    if "out" not in arguments:
        return map_leaves(lambda x: Piece(x, cut, heads) if x.ndim >= 3 else x, Tensor, results)
    # The gradient of a learnt mask comes last. Torch has expanded that mask over the heads.
    sizes = heads, *(arguments[name].shape[_HEADS] for name in ("key", "value")), heads
    return tuple(x if x is None else Piece(x, cut, size) for x, size in zip(results, sizes, strict=False))


RULES: Rules = {
    **named("mm.default addmm.default", partial(_product, "ij", "jk", "ik")),
    **named("bmm.default baddbmm.default", partial(_product, "bij", "bjk", "bik")),
    "mv.default": partial(_product, "ij", "j", "i"),
    **{
        f"_scaled_dot_product_{kernel}{direction}": _attention
        for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
        for direction in ("", "_backward")
    },
}
