"""Many boxes at once, and the overlaps between two sets of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parakit.geometry.box import Box
from parakit.geometry.mesh import Ints

# Candidate pairs examined at a time, which bounds memory for boxes that form no grid.
_BATCH = 1 << 20


@dataclass(frozen=True, eq=False)
class BoxArray:
    """Boxes as two arrays of shape (boxes, dims)."""

    offsets: Ints
    sizes: Ints

    @classmethod
    def of(cls, boxes: Sequence[Box], ndim: int) -> BoxArray:
        shape = (len(boxes), ndim)
        offsets = np.array([box.offsets for box in boxes], dtype=np.int64).reshape(shape)
        return cls(offsets, np.array([box.sizes for box in boxes], dtype=np.int64).reshape(shape))

    @property
    def ndim(self) -> int:
        return self.sizes.shape[1]

    @property
    def ends(self) -> Ints:
        return self.offsets + self.sizes

    @property
    def numels(self) -> Ints:
        return self.sizes.prod(axis=1)

    def take(self, indices: np.ndarray | slice) -> BoxArray:
        return BoxArray(self.offsets[indices], self.sizes[indices])

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Box:
        return Box(self.offsets[index].tolist(), self.sizes[index].tolist())

    def __iter__(self) -> Iterator[Box]:
        return map(Box, self.offsets.tolist(), self.sizes.tolist())


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Every (i, j) with j < counts[i], in order."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def overlaps(first: BoxArray, second: BoxArray) -> tuple[Ints, Ints, BoxArray]:
    """Each pair of boxes that share elements: its index in `first`, in `second`, and the shared box.

    Pairs are ordered by `second`, then by `first`.
    """
    pairs = _grid_pairs(first, second)
    left, right = pairs if pairs is not None else _sweep_pairs(first, second)
    offsets = np.maximum(first.offsets[left], second.offsets[right])
    sizes = np.minimum(first.ends[left], second.ends[right]) - offsets
    real = np.flatnonzero((sizes > 0).all(axis=1))
    order = real[np.argsort(right[real] * len(first) + left[real], kind="stable")]
    return left[order], right[order], BoxArray(offsets[order], sizes[order])


def _grid_pairs(first: BoxArray, second: BoxArray) -> tuple[Ints, Ints] | None:
    """The pairs, in time proportional to their number, if `first` is a full grid as mesh layouts are."""
    cells = np.zeros(len(first), dtype=np.int64)
    first_ends, second_ends, intervals = first.ends, second.ends, []
    for dim in range(first.ndim):
        starts, example, index = np.unique(first.offsets[:, dim], return_index=True, return_inverse=True)
        ends = first_ends[example, dim]
        if (ends[index] != first_ends[:, dim]).any() or (ends[:-1] > starts[1:]).any():
            return None
        cells = cells * len(starts) + index
        intervals.append((starts, ends))
    if math.prod(len(starts) for starts, _ in intervals) != len(first):
        return None
    box_in_cell = np.full(len(first), -1)
    box_in_cell[cells] = np.arange(len(first))
    if (box_in_cell < 0).any():
        return None

    right, cells = np.arange(len(second)), np.zeros(len(second), dtype=np.int64)
    for dim, (starts, ends) in enumerate(intervals):
        low = np.searchsorted(ends, second.offsets[:, dim], side="right")
        counts = np.maximum(np.searchsorted(starts, second_ends[:, dim]) - low, 0)
        parent, step = expand(counts[right])
        right = right[parent]
        cells = cells[parent] * len(starts) + low[right] + step
    return box_in_cell[cells], right


def _sweep_pairs(first: BoxArray, second: BoxArray) -> tuple[Ints, Ints]:
    """The pairs for any boxes: candidates along the most telling dim, then checked in all dims."""
    if first.ndim == 0:
        right, left = expand(np.full(len(second), len(first)))
        return left, right
    first_ends, second_ends = first.ends, second.ends

    def candidates(dim: int) -> tuple[Ints, Ints, Ints]:
        order = np.argsort(first.offsets[:, dim], kind="stable")
        reach = np.maximum.accumulate(first_ends[order, dim])
        low = np.searchsorted(reach, second.offsets[:, dim], side="right")
        high = np.searchsorted(first.offsets[order, dim], second_ends[:, dim])
        return order, low, np.maximum(high - low, 0)

    order, low, counts = min(map(candidates, range(first.ndim)), key=lambda found: int(found[2].sum()))
    lefts, rights = [], []
    batch_starts = np.flatnonzero(np.diff(np.cumsum(counts) // _BATCH)) + 1
    for batch in np.split(np.arange(len(second)), batch_starts):
        parent, step = expand(counts[batch])
        right = batch[parent]
        left = order[low[right] + step]
        meet = (first.offsets[left] < second_ends[right]) & (second.offsets[right] < first_ends[left])
        keep = meet.all(axis=1)
        lefts.append(left[keep])
        rights.append(right[keep])
    return np.concatenate(lefts), np.concatenate(rights)


def tiling_fault(boxes: BoxArray, shape: tuple[int, ...]) -> str | None:
    """Why these boxes do not cover a tensor of this shape exactly once, or None if they do."""
    outside = np.flatnonzero(((boxes.ends > shape) | (boxes.offsets < 0) | (boxes.sizes < 0)).any(axis=1))
    if len(outside):
        offsets, sizes = boxes.offsets[outside[0]].tolist(), boxes.sizes[outside[0]].tolist()
        return f"the box at {tuple(offsets)} of sizes {tuple(sizes)} reaches outside the shape {shape}"
    left, right, shared = overlaps(boxes, boxes)
    clashes = np.flatnonzero(left < right)
    if len(clashes):
        clash = clashes[0]
        return f"the boxes {boxes[left[clash]]} and {boxes[right[clash]]} overlap in {shared[clash]}"
    covered, total = int(boxes.numels.sum()), math.prod(shape)
    if covered != total:
        return f"the boxes leave a gap: they cover {covered:,} of the {total:,} elements of shape {shape}"
    return None
