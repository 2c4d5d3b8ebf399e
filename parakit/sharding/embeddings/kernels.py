"""Looks ids up in one rank's piece of a table, and takes the gradients back."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from parakit.geometry.mesh import Ints
from parakit.sharding.embeddings.batch import bag_of_each_id

_SUM, _MAX = 0, 2  # The modes of torch.embedding_bag.
_HUGE_BYTES = 32 << 20  # From here on, malloc maps fresh pages for each request.


class Reading:
    """The ids that a rank was asked for, in bags or alone, perhaps with a weight each."""

    def __init__(self, ids: Ints, lengths: Ints | None, weights: Tensor | None, device: torch.device) -> None:
        self._ids, self._lengths, self._weights, self._device = ids, lengths, weights, device
        self._winners: Tensor | None = None

    def vectors(self, piece: Tensor, take_max: bool) -> Tensor:
        """Each id's row, or each bag's sum or maximum."""
        ids = self._tensor(self._ids)
        if self._lengths is None:
            return piece.index_select(0, ids)
        if piece.numel() == 0:
            return piece.new_zeros(len(self._lengths), piece.shape[1])
        offsets = self._tensor(self._lengths.cumsum() - self._lengths)
        if take_max:
            maxima, _, _, self._winners = torch.embedding_bag(piece, ids, offsets, mode=_MAX)
            return maxima
        return torch.embedding_bag(piece, ids, offsets, mode=_SUM, per_sample_weights=self._weights)[0]

    def piece_gradient(self, piece: Tensor, grad: Tensor) -> Tensor:
        """The gradient of the piece, from that of the vectors.

        It is the lookup transposed: each row is a bag of the gradients of the vectors that it went into.
        That is exactly repeatable, and on the CPU several times as fast as torch's own backward.
        """
        if piece.numel() == 0 or len(self._ids) == 0:
            return _zeros_like(piece)
        if self._lengths is not None and self._winners is not None:
            filled = self._tensor(self._lengths > 0)
            return _zeros_like(piece).scatter_add_(0, self._winners[filled], grad[filled])
        rows, order = _sorted(self._ids)
        sources = order if self._lengths is None else bag_of_each_id(self._lengths)[order]
        weights = None if self._weights is None else self._weights[self._tensor(order)]
        if piece.nbytes < _HUGE_BYTES:
            counts = np.bincount(rows, minlength=piece.shape[0])
            return Reading(sources, counts, weights, self._device).vectors(grad, False)
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        sums = Reading(sources, np.diff(firsts, append=len(rows)), weights, self._device).vectors(grad, False)
        return _zeros_like(piece).index_copy_(0, self._tensor(rows[firsts]), sums)

    def weights_gradient(self, piece: Tensor, grad: Tensor) -> Tensor:
        """The gradient of each id's weight, as far as this piece's columns go."""
        assert self._lengths is not None
        rows, bags = self._tensor(self._ids), self._tensor(bag_of_each_id(self._lengths))
        return (piece[rows] * grad[bags]).sum(1, dtype=grad.dtype)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def sum_rows(rows: Tensor, targets: Ints, count: int) -> Tensor:
    """`count` vectors, each the sum of the rows that have it as their target. It is exactly repeatable."""
    counts = np.bincount(targets, minlength=count)
    return Reading(_sorted(targets)[1], counts, None, rows.device).vectors(rows, False)


def _sorted(keys: Ints) -> tuple[Ints, Ints]:
    """The keys in ascending order, and where each stood. Sorting both as one number beats argsort."""
    bits = len(keys).bit_length()
    packed = keys << bits | np.arange(len(keys))
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)


def _zeros_like(piece: Tensor) -> Tensor:
    if not piece.is_cpu or piece.nbytes < _HUGE_BYTES:
        return piece.new_zeros(piece.shape)
    # NumPy asks for huge pages. With small ones, page faults are most of a large table's step.
    return torch.from_numpy(np.zeros(piece.nbytes, np.uint8)).view(piece.dtype).view(piece.shape)
