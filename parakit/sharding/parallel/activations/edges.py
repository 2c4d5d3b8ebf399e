"""Differentiable steps between activations and the local tensors that a split layer computes with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parakit.sharding.parallel.activations.layouts import Cut, Peers, Terms
from parakit.sharding.parallel.activations.share import Piece, Share
from parakit.sharding.parallel.activations.tensor import SplitTensor, keep_gradient_plain, local_under, wrap
from parakit.tensors.nested import apply_to_tensors, tensors_in


@torch.compiler.allow_in_graph
def whole(x: Tensor) -> Tensor:
    """A split activation as a plain tensor, on every rank of its axis. Any other tensor as it is."""
    return x.full_tensor() if isinstance(x, SplitTensor) else x


def with_whole_outputs(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a model's forward, so that its caller can use the results on one rank alone."""
    output = forward(*args, **kwargs)
    if isinstance(output, Tensor):
        return whole(output)
    is_split = any(isinstance(tensor, SplitTensor) for tensor in tensors_in(output))
    return apply_to_tensors(whole, output) if is_split else output


def from_share(local: Tensor, cut: Cut, size: int) -> Tensor:
    """The activation of which this is the rank's share. It takes the share's memory over."""
    return _FromShare.apply(local, cut, size)


def to_share(x: Tensor, cut: Cut, *, is_saved: bool = False) -> Tensor:
    """This rank's share. With `is_saved`, a write to `x` before the backward pass is torch's usual error."""
    return _ToShare.apply(_guarded(x), cut, is_saved)


def fan_out(x: Tensor, peers: Peers) -> Tensor:
    """A plain tensor, for each rank to use in its own way. All uses share one all-reduce of its gradient."""
    return _FanOut.apply(_guarded(x), peers) if x.requires_grad and torch.is_grad_enabled() else x


def summed(local: Tensor, peers: Peers) -> Tensor:
    """The sum of the ranks' tensors."""
    return _Sum.apply(local, peers, False)


def _guarded(x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        keep_gradient_plain(x)
    return x


class _FromShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, cut: Cut, size: int) -> Tensor:
        ctx.cut = cut
        return wrap(Piece(local.detach(), cut, size).as_share())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return to_share(grad, ctx.cut), None, None


class _ToShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cut: Cut, is_saved: bool) -> Tensor:
        ctx.cut, ctx.size = cut, x.shape[cut.dim]
        ctx.save_for_backward(*([x] if is_saved and isinstance(x, SplitTensor) else []))
        return local_under(x, cut).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors  # Reading them checks their versions.
        return from_share(grad, ctx.cut, ctx.size), None, None


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.peers, True), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, peers: Peers, is_put_off: bool) -> Tensor:
        ctx.peers = peers
        if not is_put_off:
            return peers.reduced(local)
        term = local.detach().contiguous()
        return wrap(Share(term, Terms(peers), tuple(term.shape), term.stride()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return fan_out(whole(grad), ctx.peers), None, None
