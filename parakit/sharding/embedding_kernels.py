"""Looks ids up in one rank's piece of a table, and takes the gradients back."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from parakit.geometry.mesh import Ints
from parakit.sharding.embedding_batch import bag_of_each_id

_SUM, _MAX = 0, 2  # The modes of torch.embedding_bag.
_HUGE_BYTES = 4 << 20
_BLOCK_ELEMENTS = 1 << 18  # Of the gradients that are spread out at one time; they should stay in cache.


class Reading:
    """The ids that a rank was asked for, in bags or alone, perhaps with a weight each."""

    def __init__(self, ids: Ints, lengths: Ints | None, weights: Tensor | None, device: torch.device) -> None:
        self._device, self._lengths, self._weights = device, lengths, weights
        self._ids = self._tensor(ids)
        self._winners: Tensor | None = None

    def vectors(self, piece: Tensor, take_max: bool) -> Tensor:
        """Each id's row, or each bag's sum or maximum."""
        if self._lengths is None:
            return piece.index_select(0, self._ids)
        if piece.numel() == 0:
            return piece.new_zeros(len(self._lengths), piece.shape[1])
        offsets = self._tensor(self._lengths.cumsum() - self._lengths)
        if take_max:
            maxima, _, _, self._winners = torch.embedding_bag(piece, self._ids, offsets, mode=_MAX)
            return maxima
        return torch.embedding_bag(piece, self._ids, offsets, mode=_SUM, per_sample_weights=self._weights)[0]

    def piece_gradient(self, piece: Tensor, grad: Tensor) -> Tensor:
        """The gradient of the piece, from that of the vectors."""
        total = _zeros_like(piece)
        if total.numel() == 0:
            return total
        if self._lengths is not None and self._winners is not None:
            filled = self._tensor(self._lengths > 0)
            return total.scatter_add_(0, self._winners[filled], grad[filled])
        # On the CPU this is five times as fast as torch's own backward. Elsewhere, and in half precision,
        # index_add_ is not repeatable or not exact enough.
        is_direct = total.is_cpu and total.element_size() > 2
        count = self._ids.numel()
        step = max(1, _BLOCK_ELEMENTS // total.shape[1] if is_direct else count)
        bags = None if self._lengths is None else bag_of_each_id(self._lengths)
        for start in range(0, count, step):
            block = slice(start, start + step)
            ids = self._ids[block]
            rows = grad[block] if bags is None else grad.index_select(0, self._tensor(bags[block]))
            if self._weights is not None:
                rows = rows * self._weights[block].unsqueeze(1)
            if is_direct:
                total.index_add_(0, ids, rows)
            else:
                distinct, places = ids.unique(return_inverse=True)
                wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
                sums = torch.ops.aten.embedding_dense_backward(wide, places, len(distinct), -1, False)
                total.index_copy_(0, distinct, sums.to(total.dtype))
        return total

    def weights_gradient(self, piece: Tensor, grad: Tensor) -> Tensor:
        """The gradient of each id's weight, as far as this piece's columns go."""
        assert self._lengths is not None
        return (piece[self._ids] * grad[self._tensor(bag_of_each_id(self._lengths))]).sum(1, dtype=grad.dtype)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def sum_rows(rows: Tensor, targets: Ints, count: int) -> Tensor:
    """`count` vectors, each the sum of the rows that have it as their target. It is exactly repeatable."""
    order = targets.astype(np.min_scalar_type(count)).argsort(kind="stable")
    return Reading(order, np.bincount(targets, minlength=count), None, rows.device).vectors(rows, False)


def _zeros_like(piece: Tensor) -> Tensor:
    if not piece.is_cpu or piece.nbytes < _HUGE_BYTES:
        return piece.new_zeros(piece.shape)
    # NumPy asks for huge pages. With small ones, page faults are most of a large table's step.
    return torch.from_numpy(np.zeros(piece.nbytes, np.uint8)).view(piece.dtype).view(piece.shape)
