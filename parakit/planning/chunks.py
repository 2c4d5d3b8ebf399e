"""Chunks: the boxes of a tensor as they are stored, and who wrote each."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from types import MappingProxyType

import numpy as np

from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.box_array import BoxArray, expand
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Ints
from parakit.geometry.shards import Shards, shards_under
from parakit.geometry.spec import TensorSpec


@dataclass(frozen=True, slots=True)
class Division:
    """Which replica writes which part of every shard of a tensor.

    Replicas count from the lowest rank that holds the shard. `cuts` are row-major element positions in
    the tensor's `largest_shard`: `replicas[i]` writes from cut i - 1 to cut i, as far as its shard reaches.
    Manifests store divisions, so what `chunks_of` makes of one is part of the checkpoint format.
    """

    replicas: tuple[int, ...] = (0,)
    cuts: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Chunks:
    """The stored boxes of one tensor, which tile it. Rank `ranks[i]` wrote `boxes[i]`."""

    boxes: BoxArray
    ranks: Ints

    @cached_property
    def slots(self) -> Ints:
        """For each chunk, how many earlier ones have the same writer. A file holds one box of a name."""
        order, ranks = self._by_rank
        slots = np.empty_like(order)
        slots[order] = expand(np.unique(ranks, return_counts=True)[1])[1]
        return slots

    def written_by(self, rank: int) -> Ints:
        """The indices of one rank's chunks, by slot."""
        order, ranks = self._by_rank
        return order[ranks.searchsorted(rank) : ranks.searchsorted(rank, "right")]

    @cached_property
    def _by_rank(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.ranks, kind="stable")
        return order, self.ranks[order]

    def __len__(self) -> int:
        return len(self.ranks)


class Source(ABC):
    """Stored tensors that a load can be planned from: an opened checkpoint, or a save plan."""

    tensors: Mapping[str, TensorSpec]
    """Every name, the further names of tied tensors included."""
    ties: Mapping[str, str] = MappingProxyType({})
    """Each further name of a tied tensor, and the name that it is stored under."""
    follows: Mapping[str, str] = MappingProxyType({})
    """Names of optimizer state, and the name of the parameter that each belongs to."""
    checksummed: bool = True
    """Whether reads are widened to whole checksum blocks."""
    _opened_with: Mapping[str, object] = MappingProxyType({})
    """The keywords that `open_checkpoint` needs, besides the path, to open it again."""

    @abstractmethod
    def chunks(self, name: str) -> Chunks:
        """How the tensor with this stored name is cut up."""

    @abstractmethod
    def file_of(self, name: str, chunk: int) -> str:
        """The name of the file that holds one chunk of the tensor with this stored name."""


def largest_shard(shards: Shards) -> tuple[int, ...]:
    """The smallest sizes into which each of these shards fits."""
    return tuple(shards.boxes.sizes.max(axis=0, initial=0).tolist())


@lru_cache(maxsize=1024)
def chunks_of(layout: Layout, shape: tuple[int, ...], division: Division) -> Chunks:
    """The chunks that a tensor of this layout is stored in."""
    shards = shards_under(layout, shape)
    sizes = largest_shard(shards)
    bounds = list(pairwise((0, *division.cuts, math.prod(sizes))))
    if (
        len(bounds) != len(division.replicas)
        or not all(0 <= replica < layout.mesh.size for replica in division.replicas)
        or (division.cuts and any(start >= stop for start, stop in bounds))
    ):
        raise CheckpointError(f"{division} does not divide shards of sizes {sizes} on {layout.mesh}.")

    if division.cuts:
        parts = [
            (replica, Box(*part))
            for replica, (start, stop) in zip(division.replicas, bounds, strict=True)
            for part in boxes_of_range(sizes, start, stop)
        ]
        inner = BoxArray.of([box for _, box in parts], len(shape))
        shard, part = expand(np.full(len(shards.boxes), len(parts)))
        clipped = np.minimum(inner.ends[part], shards.boxes.sizes[shard]) - inner.offsets[part]
        filled = (clipped > 0).all(axis=1)
        shard, part = shard[filled], part[filled]
        boxes = BoxArray(shards.boxes.offsets[shard] + inner.offsets[part], clipped[filled])
        replicas = np.array([replica for replica, _ in parts])[part]
    else:
        # Sharing the array lets load plans share their work between tensors of one shape and layout.
        boxes, shard = shards.boxes, np.arange(len(shards.boxes))
        replicas = np.array(division.replicas)
    return Chunks(boxes, shards.ranks[shards.first_holders[shard] + replicas % shards.replica_counts[shard]])


def boxes_of_range(
    sizes: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The fewest boxes, as (offsets, sizes), that make up a row-major range of elements."""
    strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    while start < stop:
        offsets = tuple(start // stride % size for stride, size in zip(strides, sizes, strict=True))
        dim = next(d for d, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min((stop - start) // strides[dim], sizes[dim] - offsets[dim])
        yield offsets, (1,) * dim + (count,) + sizes[dim + 1 :]
        start += count * strides[dim]
