"""Reads boxes of a tensor that is stored with any strides or byte order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parakit.checkpoint.formats.crc import CrcReader, Span
from parakit.checkpoint.formats.foreign_checkpoint import Located
from parakit.checkpoint.formats.torch_save.archive import View
from parakit.checkpoint.io.fetching import WINDOW, Place, Sink, raw_dtype
from parakit.checkpoint.stores.storage import Reader
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES
from parakit.planning.load_plan import Read

_PAGE = 4096  # A shorter gap is not worth another read.


def is_plain(view: View, big_endian: bool) -> bool:
    """Whether the tensor's bytes are in row-major, little-endian order."""
    step = 1
    for size, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if size != 1 and stride != step:
            return False
        step *= size
    return not (big_endian or view.conjugated or view.negated)


class _Part(NamedTuple):
    """A box that is fetched as runs of `length` bytes. Laid end to end, they hold it with these `steps`."""

    box: Box
    starts: list[int]
    length: int
    steps: list[int]


class Strided:
    """The tensor `view`, whose storage starts at byte `start` of `file`."""

    def __init__(self, file: Reader, start: int, view: View, big_endian: bool) -> None:
        self._file, self._view, self._big_endian = file, view, big_endian
        self._itemsize = ITEMSIZES[view.dtype]
        self._start = start + view.offset * self._itemsize
        self._steps = [
            stride * self._itemsize * (size > 1)
            for size, stride in zip(view.shape, view.strides, strict=True)
        ]
        self._outer_first = sorted(range(len(view.shape)), key=lambda dim: -self._steps[dim])

    def gather(self, read: Read, sink: Sink) -> None:
        """Carries out one read of a plan."""
        self.copy(Box(read.source_offsets, read.sizes), sink, read.target_offsets)

    def copy(self, box: Box, sink: Sink, target_offsets: tuple[int, ...]) -> None:
        """Copies a box to these offsets of a sink, in the order of the file."""
        parts = list(self._parts(box))
        self._file.expect([(start, start + part.length) for part in parts for start in part.starts])
        buffer = np.empty(WINDOW, np.uint8)
        for inner, starts, length, steps in parts:
            memory = buffer.data
            for position, start in zip(range(0, WINDOW, length), starts, strict=False):
                self._file.read_into(start, memory[position : position + length])
            self._decode(buffer[: len(starts) * length])
            offsets = map(sum, zip(inner.relative_to(box).offsets, target_offsets, strict=True))
            values = np.ndarray(inner.sizes, raw_dtype(self._itemsize), buffer, strides=steps)
            sink[Box(offsets, inner.sizes).slices] = values

    def _parts(self, box: Box) -> Iterator[_Part]:
        """Halves a box along its outermost dim until what must be fetched fits the buffer."""
        outer = [dim for dim in self._outer_first if box.sizes[dim] > 1]
        halved, length = outer[:1], self._itemsize
        while outer and self._steps[outer[-1]] - length < _PAGE:
            dim = outer.pop()
            length += (box.sizes[dim] - 1) * self._steps[dim]
        if max(length * math.prod(box.sizes[dim] for dim in outer), box.numel * self._itemsize) > WINDOW:
            for half in _halves(box, halved[0]):
                yield from self._parts(half)
            return
        starts = np.array([self._start + sum(map(math.prod, zip(box.offsets, self._steps, strict=True)))])
        steps = list(self._steps)
        for dim in reversed(outer):
            steps[dim] = length * len(starts)
            starts = np.add.outer(np.arange(box.sizes[dim]) * self._steps[dim], starts).ravel()
        yield _Part(box, starts.tolist(), length, steps)

    def _decode(self, data: np.ndarray) -> None:
        is_complex = self._view.dtype.startswith("complex")
        width = self._itemsize // 2 if is_complex else self._itemsize
        numbers = data.view(f"u{width}")
        sign = numbers.dtype.type(1 << (8 * width - 1))
        if self._big_endian:
            numbers.byteswap(inplace=True)
        if self._view.negated:
            numbers ^= sign
        if self._view.conjugated and is_complex:
            numbers[1::2] ^= sign


def _halves(box: Box, dim: int) -> Iterator[Box]:
    middle = box.offsets[dim] + box.sizes[dim] // 2
    for start, stop in (box.offsets[dim], middle), (middle, box.ends[dim]):
        offsets, sizes = list(box.offsets), list(box.sizes)
        offsets[dim], sizes[dim] = start, stop - start
        yield Box(offsets, sizes)


def locate_view(reader: CrcReader, name: str, view: View, span: Span, big_endian: bool) -> Located:
    """The place of a tensor that `torch.save` wrote."""
    reader.watch(span, name)
    if is_plain(view, big_endian):
        return Located(Place(reader, span.start + view.offset * ITEMSIZES[view.dtype]), span)
    return Located(
        Place(reader, span.start, gather=Strided(reader, span.start, view, big_endian).gather), span
    )
