"""Looks ids up in one rank's pieces of tables, and takes the gradients back."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from parakit.geometry.mesh import Ints
from parakit.sharding.parallel.embeddings.batch import run_of_each, slices

_SUM, _MAX = 0, 2  # The modes of torch.embedding_bag.
_HUGE_BYTES = 32 << 20  # From here on, malloc maps fresh pages for each request.


class Reading:
    """The ids that a rank was asked for, in bags or alone, perhaps with a weight each.

    They come asker after asker, and table after table within each. So do the vectors and their gradients.
    `counts` and `outputs` have the number of ids and of vectors, by asker and table.
    """

    def __init__(
        self, ids: Ints, lengths: Ints | None, weights: Tensor | None, counts: Ints, outputs: Ints
    ) -> None:
        self._ids, self._lengths, self._weights = ids, lengths, weights
        self._counts, self._outputs = counts, outputs
        self._winners: Tensor | None = None

    def vectors(self, pieces: list[Tensor], take_max: bool) -> Tensor:
        """Each id's row, or each bag's sum. The maximum takes one table at a time."""
        if self._lengths is None:
            return self._rows(pieces)
        device, bags = pieces[0].device, self._outputs.sum(0)
        lengths = _by_table(torch.from_numpy(self._lengths), self._outputs).numpy()
        counts = self._counts.sum(0)
        offsets = lengths.cumsum() - lengths - (counts.cumsum() - counts).repeat(bags)
        ids = self._for_each_table(_tensor(self._ids, device))
        weights = [None] * len(pieces) if self._weights is None else self._for_each_table(self._weights)
        starts = _tensor(offsets, device).split_with_sizes(bags.tolist())
        found = {}
        for table in self._asked():
            piece, arguments = pieces[table], (ids[table], starts[table])
            if piece.numel() == 0:
                found[table] = piece.new_zeros(len(starts[table]), piece.shape[1])
            elif take_max:
                found[table], _, _, self._winners = torch.embedding_bag(piece, *arguments, mode=_MAX)
            else:
                found[table] = torch.embedding_bag(piece, *arguments, False, _SUM, False, weights[table])[0]
        return _by_asker(found, self._outputs, pieces[0])

    def gradient(self, pieces: list[Tensor], grad: Tensor) -> Tensor:
        """The gradients of the pieces, one below the other, from that of the vectors.

        It is the lookup transposed: each row is a bag of the gradients of the vectors that it went into.
        That is exactly repeatable, and on the CPU several times as fast as torch's own backward.
        """
        heights = np.array([piece.shape[0] for piece in pieces])
        height = int(heights.sum())
        if grad.numel() == 0 or len(self._ids) == 0:
            return _zeros(height, grad)
        if self._lengths is not None and self._winners is not None:
            filled = _tensor(self._lengths > 0, grad.device)
            return _zeros(height, grad).scatter_add_(0, self._winners[filled], grad[filled])
        ids = self._ids
        if len(pieces) > 1:
            ids = ids + np.tile(heights.cumsum() - heights, len(self._counts)).repeat(self._counts.ravel())
        sources = np.arange(len(ids)) if self._lengths is None else run_of_each(self._lengths)
        weights = None
        if self._weights is None:
            rows, sources = _sorted(ids, sources)
        else:
            rows, order = _sorted(ids, np.arange(len(ids)))
            sources, weights = sources[order], self._weights[_tensor(order, grad.device)]
        if height * grad[0].nbytes < _HUGE_BYTES:
            return _sums(grad, sources, np.bincount(rows, minlength=height), weights)
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        sums = _sums(grad, sources, np.diff(firsts, append=len(rows)), weights)
        return _zeros(height, grad).index_copy_(0, _tensor(rows[firsts], grad.device), sums)

    def weights_gradient(self, pieces: list[Tensor], grad: Tensor) -> Tensor:
        """The gradient of each id's weight, as far as these pieces' columns go."""
        assert self._lengths is not None
        if len(self._ids) == 0:
            return grad.new_empty(0)
        bags = _tensor(run_of_each(self._lengths), grad.device)
        return (self._rows(pieces) * grad[bags]).sum(1, dtype=grad.dtype)

    def _rows(self, pieces: list[Tensor]) -> Tensor:
        ids = self._for_each_table(_tensor(self._ids, pieces[0].device))
        found = {table: pieces[table].index_select(0, ids[table]) for table in self._asked()}
        return _by_asker(found, self._counts, pieces[0])

    def _asked(self) -> list[int]:
        return np.flatnonzero(self._outputs.sum(0)).tolist()

    def _for_each_table(self, of_ids: Tensor) -> tuple[Tensor, ...]:
        return _by_table(of_ids, self._counts).split_with_sizes(self._counts.sum(0).tolist())


def sum_rows(rows: Tensor, targets: Ints, count: int) -> Tensor:
    """`count` vectors, each the sum of the rows that have it as their target. It is exactly repeatable."""
    if rows.numel() == 0:
        return rows.new_zeros(count, rows.shape[1])
    return _sums(rows, _sorted(targets, np.arange(len(targets)))[1], np.bincount(targets, minlength=count))


def place_rows(rows: Tensor, targets: Ints) -> Tensor:
    """The rows, of any dtype, each moved to a target of its own."""
    sources = np.empty_like(targets)
    sources[targets] = np.arange(len(targets))
    return rows.index_select(0, _tensor(sources, rows.device))


def _sums(rows: Tensor, chosen: Ints, lengths: Ints, weights: Tensor | None = None) -> Tensor:
    ids, offsets = _tensor(chosen, rows.device), _tensor(lengths.cumsum() - lengths, rows.device)
    return torch.embedding_bag(rows, ids, offsets, mode=_SUM, per_sample_weights=weights)[0]


def _by_table(flat: Tensor, sizes: Ints) -> Tensor:
    """Blocks with sizes by asker and table, reordered so that those of a table follow each other."""
    if 1 in sizes.shape:
        return flat
    tables, parts = sizes.shape[1], slices(sizes.ravel().tolist())
    filled = [part for table in range(tables) for part in parts[table::tables] if part.stop > part.start]
    if flat.is_cpu and flat.dtype == torch.int64:  # NumPy cuts small pieces several times as fast.
        numbers = flat.numpy()
        return torch.from_numpy(np.concatenate([numbers[:0], *(numbers[part] for part in filled)]))
    return torch.cat([flat[:0], *(flat[part] for part in filled)])


def _by_asker(found: dict[int, Tensor], sizes: Ints, like: Tensor) -> Tensor:
    """The vectors of each table, joined so that those for one asker follow each other."""
    if len(found) < 2:
        return next(iter(found.values())) if found else like.new_empty(0)
    columns = sizes.T.tolist()
    blocks = [vectors.split_with_sizes(columns[table]) for table, vectors in found.items()]
    return torch.cat([block for asker in zip(*blocks, strict=True) for block in asker])


def _sorted(keys: Ints, rising: Ints) -> tuple[Ints, Ints]:
    """The keys in ascending order, and the `rising` number of each. Sorting both as one beats argsort."""
    bits = int(rising[-1]).bit_length()
    packed = keys << bits | rising
    if int(keys.max()).bit_length() + bits < 32:
        packed = packed.astype(np.int32)
    packed.sort()
    packed = packed.astype(np.int64, copy=False)
    return packed >> bits, packed & ((1 << bits) - 1)


def _tensor(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device)


def _zeros(height: int, like: Tensor) -> Tensor:
    shape = (height, like.shape[1])
    if not like.is_cpu or (nbytes := height * like.shape[1] * like.itemsize) < _HUGE_BYTES:
        return like.new_zeros(shape)
    # NumPy asks for huge pages. With small ones, page faults are most of a large table's step.
    return torch.from_numpy(np.zeros(nbytes, np.uint8)).view(like.dtype).view(shape)
