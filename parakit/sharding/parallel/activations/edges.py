"""Differentiable steps between activations and the local tensors that a split layer computes with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parakit.sharding.parallel.activations.gradients import keep_gradient_plain
from parakit.sharding.parallel.activations.layouts import Cut, Peers, Terms
from parakit.sharding.parallel.activations.share import Piece, Share
from parakit.sharding.parallel.activations.tensor import SplitTensor, local_under, wrap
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
    return _FromShare.apply(_guarded(local) if cut.peers.is_outer else local, cut, size)


def to_share(x: Tensor, cut: Cut, *, is_saved: bool = False) -> Tensor:
    """This rank's share. With `is_saved`, a write to `x` before the backward pass is torch's usual error."""
    return _ToShare.apply(_guarded(x, cut.peers.is_outer), cut, is_saved)


def fan_out(x: Tensor, peers: Peers) -> Tensor:
    """A plain tensor, for each rank to use in its own way. All uses share one all-reduce of its gradient."""
    return _FanOut.apply(_guarded(x), peers) if x.requires_grad and torch.is_grad_enabled() else x


def gathered_for_all(x: Tensor, peers: Peers) -> Tensor:
    """As `fan_out`, for an activation whose sequence is split. Its gradient is reduce-scattered."""
    return _FanOut.apply(whole(x), peers) if x.requires_grad and torch.is_grad_enabled() else whole(x)


def summed(local: Tensor, peers: Peers, into: Cut | None = None) -> Tensor:
    """The sum of the ranks' tensors: whole, or reduce-scattered into a cut."""
    return _Sum.apply(local, peers, into)


def summed_plainly(local: Tensor, peers: Peers) -> Tensor:
    """As `summed`, along an axis of any role. Each rank's tensor gets the sum's whole gradient."""
    return _PlainSum.apply(local, peers)


def _guarded(x: Tensor, is_outer: bool = False) -> Tensor:
    if torch.is_grad_enabled():
        keep_gradient_plain(x, is_outer=is_outer)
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
        return _Sum.apply(grad, ctx.peers, Terms(ctx.peers)), None


class _PlainSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, peers: Peers) -> Tensor:
        return peers.reduced(local)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return whole(grad), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, peers: Peers, layout: Cut | Terms | None) -> Tensor:
        ctx.peers = peers
        if layout is None:
            return peers.reduced(local)
        if isinstance(layout, Cut):
            return wrap(Piece(layout.take_sum(local), layout, local.shape[layout.dim]).as_share())
        term = local.detach().contiguous()
        return wrap(Share(term, layout, tuple(term.shape), term.stride()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return fan_out(whole(grad), ctx.peers), None, None
