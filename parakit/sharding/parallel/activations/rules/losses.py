"""Rules for the softmax and the cross-entropy. Along a split dim, ranks exchange a few numbers a row."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from parakit.sharding.parallel.activations.layouts import Cut
from parakit.sharding.parallel.activations.rules.call import Call, Rules, named, require
from parakit.sharding.parallel.activations.rules.dims import along_others, worked_dims
from parakit.sharding.parallel.activations.share import Share

_NO_REDUCTION, _MEAN = 0, 1
ELSEWHERE = -1


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _softmax(call: Call, *, is_log: bool) -> Any:
    (x, _, to_float), dim, peers = call.args, call.cut.dim, call.cut.peers
    if dim not in worked_dims(call):
        return along_others(call)
    call.require_all_ranks()
    require(x.local.is_floating_point())
    shifted = _widened(x.local) - peers.reduced(_widened(x.local.amax(dim, keepdim=True)), "max")
    total = peers.reduced(shifted.exp().sum(dim, keepdim=True))
    result = shifted.sub_(total.log()) if is_log else shifted.exp_().div_(total)
    return call.pieces(result if to_float else result.to(x.local.dtype), dim)


def _softmax_backward(call: Call, *, is_log: bool) -> Any:
    dim, peers = call.cut.dim, call.cut.peers
    if dim not in worked_dims(call):
        return along_others(call)
    grad, result = (_widened(call.local(x, dim)) for x in call.args[:2])
    if is_log:
        local = torch.addcmul(grad, result.exp(), peers.reduced(grad.sum(dim, keepdim=True)), value=-1)
    else:
        local = result * (grad - peers.reduced((grad * result).sum(dim, keepdim=True)))
    return call.pieces(local.to(call.args[3]), dim)


def _logsumexp(call: Call) -> Any:
    dims, x, peers = worked_dims(call), call.lead.local, call.cut.peers
    if call.cut.dim not in dims:
        return along_others(call)
    call.require_all_ranks()
    require(x.is_floating_point())
    shift = peers.reduced(_widened(x.amax(dims, keepdim=True)), "max").nan_to_num(0, 0, 0)
    result = (peers.reduced((x - shift).exp_().sum(dims, keepdim=True)).log_() + shift).to(x.dtype)
    return result if call.named()["keepdim"] else result.squeeze(dims).clone()


def _gather(call: Call) -> Tensor:
    """Picks entries along the split dim, such as the log-probabilities of some tokens."""
    x, _, index = call.args
    require(isinstance(x, Share) and isinstance(index, Tensor) and worked_dims(call) == [call.cut.dim])
    require(x.local.is_floating_point())
    call.require_all_ranks()
    own = local_positions(call.cut, call.size, index)
    picked = x.local.gather(call.cut.dim, own.clamp(min=0))
    return call.cut.peers.reduced(picked.masked_fill(own == ELSEWHERE, 0))


def local_positions(cut: Cut, size: int, positions: Tensor) -> Tensor:
    """Where these positions of the cut dim lie in this rank's share, or ELSEWHERE.

    One that is out of range fails on every rank, as in torch's own kernels, with no wait for the device.
    """
    held = cut.at(0).take(torch.arange(size, device=positions.device))
    places = held.new_full((size,), ELSEWHERE).scatter(0, held, torch.arange(len(held), device=held.device))
    return places.index_select(0, positions.reshape(-1)).view(positions.shape)


def _own_classes(call: Call) -> dict[str, Any]:
    """The arguments of a loss in which the targets of other ranks are ignored."""
    arguments = call.named()
    x, target, weight = arguments["self"], arguments["target"], arguments["weight"]
    require(isinstance(x, Share) and sum(isinstance(other, Share) for other in call.operands()) == 1)
    require(x.ndim > 1 and call.cut.dim == 1 and target.dtype == torch.int64)
    call.require_all_ranks()
    is_ignored = target == arguments["ignore_index"]
    own = local_positions(call.cut, call.size, target.masked_fill(is_ignored, 0))
    weight = None if weight is None else call.local(weight, 0).contiguous()
    own = own.masked_fill(is_ignored, ELSEWHERE)
    return {**arguments, "self": x.local, "target": own, "weight": weight, "ignore_index": ELSEWHERE}


def _nll_loss(call: Call) -> Any:
    arguments, peers = _own_classes(call), call.cut.peers
    losses, no_weight = call.operation(*{**arguments, "reduction": _NO_REDUCTION}.values())
    if arguments["reduction"] == _NO_REDUCTION:
        return peers.reduced(losses), no_weight
    target, weight, wide = arguments["target"], arguments["weight"], _widened(losses)
    weights = (target != ELSEWHERE) * (1 if weight is None else weight[target])
    total, count = peers.reduced(torch.stack([wide.sum(), weights.sum(dtype=wide.dtype)]))
    loss = total / count if arguments["reduction"] == _MEAN else total
    return loss.to(losses.dtype, copy=True), count.to(losses.dtype, copy=True)


def _nll_loss_backward(call: Call) -> Any:
    return call.pieces(call.operation(*_own_classes(call).values()), call.cut.dim)


RULES: Rules = {
    "_softmax": partial(_softmax, is_log=False),
    "_log_softmax": partial(_softmax, is_log=True),
    "_softmax_backward_data": partial(_softmax_backward, is_log=False),
    "_log_softmax_backward_data": partial(_softmax_backward, is_log=True),
    "logsumexp.default": _logsumexp,
    "gather.default": _gather,
    **named("nll_loss_forward nll_loss2d_forward", _nll_loss),
    **named("nll_loss_backward nll_loss2d_backward", _nll_loss_backward),
}
