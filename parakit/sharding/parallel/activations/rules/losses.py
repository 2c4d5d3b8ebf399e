"""Rules for the softmax and the cross-entropy. Along a split dim, ranks exchange a few numbers a row."""

from __future__ import annotations

import math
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


def _gather(call: Call) -> Any:
    """Picks entries along the split dim, such as the log-probabilities of some tokens."""
    x, _, index = call.args
    if call.cut.dim not in worked_dims(call):
        return along_others(call)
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


def check_range(positions: Tensor, size: int) -> None:
    """Fails on every rank for one that is out of range, and not only on the rank that gets it."""
    positions.new_empty(size, dtype=torch.bool).index_select(0, positions.reshape(-1))


def _splits_rows(call: Call) -> bool:
    x = call.named()["self"]
    require(isinstance(x, Share) and x.ndim > 1)
    call.follow(x)
    return call.cut.dim != 1


def _own_rows(call: Call) -> dict[str, Any]:
    """The arguments of a loss of this rank's rows."""
    arguments, dim = call.named(), call.cut.dim
    call.require_all_ranks()
    own = {"self": arguments["self"].local, "target": call.local(arguments["target"], max(dim - 1, 0))}
    if "grad_output" in arguments:
        grad = arguments["grad_output"]
        own["grad_output"] = call.local(grad, max(dim - 1, 0) if grad.ndim else None)
    require(not isinstance(arguments["weight"], Share))
    return {**arguments, **own, "target": own["target"].contiguous()}


def _nll_loss(call: Call) -> Any:
    splits_rows, peers = _splits_rows(call), call.cut.peers
    arguments = _own_rows(call) if splits_rows else _own_classes(call)
    ignored = arguments["ignore_index"]
    if splits_rows and isinstance(target := call.named()["target"], Tensor):
        check_range(target.masked_fill(target == ignored, 0).long(), call.lead.shape[1])
    losses, no_weight = call.operation(*{**arguments, "reduction": _NO_REDUCTION}.values())
    if arguments["reduction"] == _NO_REDUCTION:
        return call.pieces(losses, max(call.cut.dim - 1, 0)) if splits_rows else peers.reduced(
            losses
        ), no_weight
    target, weight, wide = arguments["target"], arguments["weight"], _widened(losses)
    counts = target != ignored
    weights = counts if weight is None else counts * weight[target * counts]
    total, count = peers.reduced(torch.stack([wide.sum(), weights.sum(dtype=wide.dtype)]))
    loss = total / count if arguments["reduction"] == _MEAN else total
    return loss.to(losses.dtype, copy=True), count.to(losses.dtype, copy=True)


def _nll_loss_backward(call: Call) -> Any:
    arguments = _own_rows(call) if _splits_rows(call) else _own_classes(call)
    return call.pieces(call.operation(*arguments.values()), call.cut.dim)


def _each_element(call: Call) -> tuple[Any, int]:
    """A loss such as the squared error, or its gradient, before the reduction. And that reduction."""
    arguments = call.named()
    require(all(x.ndim == 0 or tuple(x.shape) == call.lead.shape for x in call.operands()))
    call.require_all_ranks()
    local = {
        name: call.local(x, call.cut.dim if x.ndim else None) if isinstance(x, Share | Tensor) else x
        for name, x in arguments.items()
    }
    return call.operation(**{**local, "reduction": _NO_REDUCTION}), arguments["reduction"]


def _elementwise_loss(call: Call) -> Any:
    losses, reduction = _each_element(call)
    if reduction == _NO_REDUCTION:
        return call.pieces(losses, call.cut.dim)
    total = call.cut.peers.reduced(_widened(losses).sum())
    return (total / math.prod(call.lead.shape) if reduction == _MEAN else total).to(losses.dtype)


def _elementwise_loss_backward(call: Call) -> Any:
    grad, reduction = _each_element(call)
    return call.pieces(grad / math.prod(call.lead.shape) if reduction == _MEAN else grad, call.cut.dim)


RULES: Rules = {
    "_softmax": partial(_softmax, is_log=False),
    "_log_softmax": partial(_softmax, is_log=True),
    "_softmax_backward_data": partial(_softmax_backward, is_log=False),
    "_log_softmax_backward_data": partial(_softmax_backward, is_log=True),
    "logsumexp.default": _logsumexp,
    "gather.default": _gather,
    **named("nll_loss_forward nll_loss2d_forward", _nll_loss),
    **named("nll_loss_backward nll_loss2d_backward", _nll_loss_backward),
    **named("mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits", _elementwise_loss),
    **named("mse_loss_backward smooth_l1_loss_backward huber_loss_backward", _elementwise_loss_backward),
}
