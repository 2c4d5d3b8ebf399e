"""Rules for matrix products."""

from __future__ import annotations

from functools import partial
from typing import Any

from parakit.sharding.parallel.activations.rules.call import Call, Rules, named, require
from parakit.sharding.parallel.activations.share import Piece, Share


def _product(first: str, second: str, result: str, call: Call) -> Any:
    """The dims of the factors and of the result have letters, as in einsum."""
    *added, a, b = call.args
    require(isinstance(a, Share) or isinstance(b, Share))
    require((a.ndim, b.ndim) == (len(first), len(second)))
    call.follow(a if isinstance(a, Share) else b)
    letter = (first if isinstance(a, Share) else second)[call.cut.dim]
    dim, is_attention = result.find(letter), call.cut.peers.splits_sequence and "b" in result
    require(dim >= 0 or not added)
    added = [call.local(x, dim + x.ndim - len(result), broadcasts=True) for x in added]
    if is_attention and letter == "i" and isinstance(b, Share):
        b = b.layout.join(
            b.local, b.shape
        )  # This rank's queries meet all keys or values, which are not kept.
    factors = call.local(a, first.find(letter)), call.local(b, second.find(letter))
    local = call.operation(*added, *factors, **call.kwargs)
    if dim >= 0:
        return call.pieces(local, dim)
    if is_attention and call.size in local.shape[1:]:  # The gradient of those keys or values.
        cut = call.cut.at(2 if local.shape[2] == call.size else 1)
        return Piece(cut.take_sum(local), cut, call.size)
    return call.summed(local)


RULES: Rules = {
    **named("mm.default addmm.default", partial(_product, "ij", "jk", "ik")),
    **named("bmm.default baddbmm.default", partial(_product, "bij", "bjk", "bik")),
    "mv.default": partial(_product, "ij", "j", "i"),
}
