"""Differentiable collectives along mesh axes, with pieces of any size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parakit.geometry.mesh import Axes, Mesh
from parakit.tensors.groups import process_group

Move = Callable[[Tensor], Tensor]
Sizes = Sequence[int]


def chunk_sizes(size: int, count: int) -> list[int]:
    """The sizes of the pieces of a dim, as a layout splits it."""
    piece = -(-size // count)
    return [max(0, min(piece, size - index * piece)) for index in range(count)]


class Axis:
    """This rank's neighbours along one or several axes of a mesh.

    A value is *shared* if all of them hold it and count it once, and *own* if each rank's copy counts.
    The two differ in the gradient: those of own copies are summed.
    """

    def __init__(self, mesh: Mesh, axes: Axes) -> None:
        self.group = process_group(mesh, axes)
        self.size = mesh.axis_size(axes)
        self.index = dist.get_rank(self.group)

    def fan_out(self, x: Tensor) -> Tensor:
        """A shared value, for each rank to use in its own way."""
        return _paired(x, _alias, self.summed)

    def sum(self, x: Tensor) -> Tensor:
        """The sum of the ranks' values, shared."""
        return _paired(x, self.summed, _alias)

    def split(self, x: Tensor, dim: int, sizes: Sizes) -> Tensor:
        """This rank's piece of a shared value."""
        return _paired(x, partial(self._piece, dim, sizes), partial(self._joined, dim, sizes))

    def join(self, x: Tensor, dim: int, sizes: Sizes) -> Tensor:
        """The ranks' pieces side by side, shared."""
        return _paired(x, partial(self._joined, dim, sizes), partial(self._piece, dim, sizes))

    def gather(self, x: Tensor, dim: int, sizes: Sizes) -> Tensor:
        """The ranks' pieces side by side, as each rank's own copy."""
        return _paired(x, partial(self._joined, dim, sizes), partial(self._summed_piece, dim, sizes))

    def sum_scatter(self, x: Tensor, dim: int, sizes: Sizes) -> Tensor:
        """This rank's piece of the sum of the ranks' values."""
        return _paired(x, partial(self._summed_piece, dim, sizes), partial(self._joined, dim, sizes))

    def exchange(self, x: Tensor, cut_dim: int, sent: Sizes, join_dim: int, received: Sizes) -> Tensor:
        """Cuts `x` into one piece for each rank, and joins the pieces that arrive."""
        there = partial(self._exchanged, cut_dim, sent, join_dim, received)
        return _paired(x, there, partial(self._exchanged, join_dim, received, cut_dim, sent))

    def summed(self, x: Tensor) -> Tensor:
        """The sum of the ranks' values, outside autograd."""
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def stacked(self, x: Tensor) -> Tensor:
        """The ranks' values, of one shape, along a new first dim, outside autograd."""
        values = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(values), x.contiguous(), group=self.group)
        return values

    def _piece(self, dim: int, sizes: Sizes, x: Tensor) -> Tensor:
        return x.split(list(sizes), dim)[self.index].clone(memory_format=torch.contiguous_format)

    def _joined(self, dim: int, sizes: Sizes, x: Tensor) -> Tensor:
        if x.shape[dim] < max(sizes):
            x = torch.cat([x, x.new_zeros(_resized(x.shape, dim, max(sizes) - x.shape[dim]))], dim)
        pieces = zip(self.stacked(x), sizes, strict=True)
        return torch.cat([piece.narrow(dim, 0, size) for piece, size in pieces], dim)

    def _summed_piece(self, dim: int, sizes: Sizes, x: Tensor) -> Tensor:
        shapes = [_resized(x.shape, dim, sizes[self.index])] * self.size
        return torch.stack(self._all_to_all(x.split(list(sizes), dim), shapes)).sum(0, dtype=x.dtype)

    def _exchanged(self, cut_dim: int, sent: Sizes, join_dim: int, received: Sizes, x: Tensor) -> Tensor:
        mine = _resized(x.shape, cut_dim, sent[self.index])
        shapes = [_resized(mine, join_dim, size) for size in received]
        return torch.cat(self._all_to_all(x.split(list(sent), cut_dim), shapes), join_dim)

    def _all_to_all(self, pieces: Sequence[Tensor], shapes: Sequence[Sizes]) -> list[Tensor]:
        counts = [math.prod(shape) for shape in shapes]
        outgoing = torch.cat([piece.reshape(-1) for piece in pieces])
        incoming = outgoing.new_empty(sum(counts))
        dist.all_to_all_single(incoming, outgoing, counts, [p.numel() for p in pieces], group=self.group)
        return [flat.view(*shape) for flat, shape in zip(incoming.split(counts), shapes, strict=True)]


class _Paired(torch.autograd.Function):
    """A linear move, with the move that carries its gradient back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Move, back: Move) -> Tensor:
        ctx.moves = (back, there)
        return there(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _paired(grad, *ctx.moves), None, None


def _paired(x: Tensor, there: Move, back: Move) -> Tensor:
    return _Paired.apply(x, there, back) if x.requires_grad and torch.is_grad_enabled() else there(x)


def _alias(x: Tensor) -> Tensor:
    return x.view_as(x)


def _resized(shape: Sizes, dim: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dim] = size
    return resized
