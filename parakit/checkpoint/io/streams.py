"""Streams of bytes, and how boxes and files are cut into them."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence

from parakit.geometry.box import Box
from parakit.planning.chunks import boxes_of_range

BATCH_BYTES = 128 << 10
"""Written at a time. Larger writes take larger pages of cache, which virtual machines are slow to supply."""
SLAB_BYTES = 16 << 20

Batches = Iterable[Sequence[memoryview]]
"""A stream of bytes. The memory of one batch may be reused once the next has been asked for."""
Stream = Callable[[int, int, int], Batches]
"""Gives the bytes from `start` to `stop`. Their `position` in a file is a hint for `batched`."""


def batched(buffers: Iterable[memoryview], position: int = 0) -> Batches:
    """Buffers as batches that end at round places of a file, if the first byte goes to `position`."""
    batch, room = list[memoryview](), BATCH_BYTES - position % BATCH_BYTES
    for data in buffers:
        size, start = len(data), 0
        while size - start >= room:
            yield [*batch, data[start : start + room]]
            batch, start, room = [], start + room, BATCH_BYTES
        if start < size:
            batch.append(data[start:] if start else data)
            room -= size - start
    if batch:
        yield batch


def stream_from(data: memoryview) -> Stream:
    return lambda start, stop, position: batched([data[start:stop]], position)


def slabs(box: Box, itemsize: int, most: int = SLAB_BYTES) -> Iterator[Box]:
    """Boxes of at most `most` bytes whose elements, one box after another, are those of `box` in order."""
    sizes = box.sizes
    if box.numel * itemsize <= most:
        yield from [box] * bool(box.numel)
        return
    dim = next(dim for dim in range(box.ndim) if math.prod(sizes[dim + 1 :]) * itemsize <= most)
    step = most // (math.prod(sizes[dim + 1 :]) * itemsize)
    for outer in itertools.product(*map(range, box.offsets[:dim], box.ends[:dim])):
        for start in range(box.offsets[dim], box.ends[dim], step):
            count = min(step, box.ends[dim] - start)
            yield Box((*outer, start, *box.offsets[dim + 1 :]), (1,) * dim + (count, *sizes[dim + 1 :]))


class Extents:
    """Chunks of these sizes in bytes, one after another."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.bounds = [0, *itertools.accumulate(sizes)]
        self.nbytes = self.bounds[-1]

    def index_at(self, position: int) -> int:
        return bisect_right(self.bounds, position) - 1

    def within(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each chunk that has bytes from `start` to `stop`: its index, and their start and stop in it."""
        bounds, index = self.bounds, self.index_at(start)
        while start < stop:
            first, end = bounds[index], min(bounds[index + 1], stop)
            if start < end:
                yield index, start - first, end - first
            start, index = end, index + 1


def boxes_of_bytes(box: Box, itemsize: int, start: int, stop: int) -> Iterator[Box]:
    """The boxes that make up a range of a box's bytes, in order."""
    if stop - start == box.numel * itemsize:
        yield box
        return
    for offsets, sizes in boxes_of_range(box.sizes, start // itemsize, stop // itemsize):
        yield Box(map(sum, zip(box.offsets, offsets, strict=True)), sizes)
