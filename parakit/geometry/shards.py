"""The boxes of all ranks at once, as arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from parakit.geometry.box import whole_numbers
from parakit.geometry.box_array import BoxArray
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Ints


@dataclass(frozen=True, eq=False)
class Shards:
    """The distinct, non-empty boxes of a tensor, and who holds each.

    Rank `ranks[i]` holds box `indices[i]`. These pairs are ordered by box, then by rank.
    """

    boxes: BoxArray
    indices: Ints
    ranks: Ints

    @cached_property
    def replica_counts(self) -> Ints:
        """How many ranks hold each box."""
        return np.bincount(self.indices, minlength=len(self.boxes))

    @cached_property
    def first_holders(self) -> Ints:
        """Where each box's holders start in `ranks`."""
        return np.cumsum(self.replica_counts) - self.replica_counts

    def holders(self, index: int) -> Ints:
        """The ranks that hold one box, in ascending order."""
        return self.ranks[self.first_holders[index] :][: self.replica_counts[index]]

    def held_by(self, rank: int) -> Ints:
        """The indices of the boxes that one rank holds."""
        order, ranks = self._by_rank
        return self.indices[order[ranks.searchsorted(rank) : ranks.searchsorted(rank, "right")]]

    def sum_by_rank(self, per_box: Ints, world_size: int) -> Ints:
        """For each rank, the sum of `per_box` over the boxes that it holds."""
        totals = np.zeros(world_size, dtype=np.int64)
        np.add.at(totals, self.ranks, per_box[self.indices])
        return totals

    @cached_property
    def _by_rank(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.ranks, kind="stable")
        return order, self.ranks[order]


def shards_under(layout: Layout, shape: Sequence[int]) -> Shards:
    """The shards of a tensor of this shape."""
    return _shards(layout, whole_numbers(shape, "A shape's sizes"))


@lru_cache(maxsize=256)
def _shards(layout: Layout, shape: tuple[int, ...]) -> Shards:
    layout.check(shape)
    if layout._listed is not None:
        pairs = sorted((box, rank) for rank, held in layout._listed.items() for box in held)
        index = {box: position for position, box in enumerate(dict.fromkeys(box for box, _ in pairs))}
        indices = np.array([index[box] for box, _ in pairs], dtype=np.int64)
        ranks = np.array([rank for _, rank in pairs], dtype=np.int64)
        return Shards(BoxArray.of(list(index), len(shape)), indices, ranks)

    mesh, grid = layout.mesh, layout.mesh.grid
    splitting = [axis for axes in layout.dims for axis in axes]
    counts = [mesh.axis_size(axis) for axis in splitting]
    count = math.prod(counts)
    places = dict(zip(splitting, np.indices(counts).reshape(len(counts), count), strict=True))
    offsets, sizes = np.empty((2, count, len(shape)), dtype=np.int64)
    for dim, span in enumerate(layout._spans(shape, places)):
        offsets[:, dim], sizes[:, dim] = span
    order = [mesh.axis_names.index(axis) for axis in (*splitting, *layout.replicated_axes)]
    filled = (sizes > 0).all(axis=1)
    holders = np.sort(grid.transpose(order).reshape(count, -1)[filled], axis=1)
    indices = np.repeat(np.arange(len(holders)), holders.shape[1])
    return Shards(BoxArray(offsets[filled], sizes[filled]), indices, holders.ravel())
