"""Shows a tensor that is stored with any strides or byte order as plain row-major bytes."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence

import numpy as np

from parakit.checkpoint.fetching import boxes_of_range, bytes_of, raw_array
from parakit.checkpoint.foreign.archive import View
from parakit.checkpoint.storage import Reader
from parakit.geometry.dtypes import ITEMSIZES

# A row of a transposed tensor is spread over the whole file, so many rows are gathered at a time.
_SLAB = 16 << 20
_BUFFER = 1 << 20
_PAGE = 4096


def is_plain(view: View, big_endian: bool) -> bool:
    """Whether the tensor's bytes are already in row-major, little-endian order."""
    step = 1
    for size, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if size != 1 and stride != step:
            return False
        step *= size
    return not (big_endian or view.conjugated or view.negated)


class StridedReader(Reader):
    """The row-major bytes of `view`, whose storage starts at byte `start` of `file`."""

    def __init__(self, file: Reader, start: int, view: View, big_endian: bool) -> None:
        self._file, self._view, self._big_endian = file, view, big_endian
        self._itemsize = ITEMSIZES[view.dtype]
        self._start = start + view.offset * self._itemsize
        self._stops: list[int] = []
        self._slab, self._slab_start = memoryview(b""), 0

    def size(self) -> int:
        return math.prod(self._view.shape) * self._itemsize

    def expect(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._stops = sorted(stop for _, stop in ranges)

    def read_into(self, offset: int, out: memoryview) -> None:
        if not self._slab_start <= offset <= offset + len(out) <= self._slab_start + len(self._slab):
            last = self._stops[-1] if self._stops else 0
            if last > offset + _SLAB:
                index = bisect.bisect_right(self._stops, offset + _SLAB)
                inside = index > 0 and self._stops[index - 1] >= offset + len(out)
                last = self._stops[index - 1] if inside else offset + _SLAB
            self._fill(offset, max(last, offset + len(out)))
        out[:] = self._slab[offset - self._slab_start :][: len(out)]

    def close(self) -> None:
        self._slab, self._stops = memoryview(b""), []
        self._file.close()

    def _fill(self, start: int, stop: int) -> None:
        first, last = start // self._itemsize, -(-stop // self._itemsize)
        self._slab = memoryview(b"")
        slab, position = raw_array((last - first,), self._itemsize), 0
        shape, strides = self._view.shape or (1,), self._view.strides or (1,)
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        steps = tuple(strides[dim] * self._itemsize for dim in order)
        pieces: list[tuple[int, int, np.ndarray]] = []
        for offsets, sizes in boxes_of_range(shape, first, last):
            target = slab[position : position + math.prod(sizes)].reshape(sizes).transpose(order)
            corner = self._start + sum(map(math.prod, zip(offsets, strides, strict=True))) * self._itemsize
            pieces += _pieces(corner, steps, target)
            position += target.size
        self._file.expect([(begin, begin + span) for begin, span, _ in pieces])
        buffer = np.empty(_BUFFER, np.uint8)
        for begin, span, target in pieces:
            self._file.read_into(begin, buffer.data[:span])
            target[...] = np.ndarray(target.shape, slab.dtype, buffer, strides=steps)
        self._decode(slab)
        self._slab, self._slab_start = bytes_of(slab), first * self._itemsize

    def _decode(self, slab: np.ndarray) -> None:
        is_complex = self._view.dtype.startswith("complex")
        width = self._itemsize // 2 if is_complex else self._itemsize
        parts = slab.view(f"u{width}")
        sign = parts.dtype.type(1 << (8 * width - 1))
        if self._big_endian:
            parts.byteswap(inplace=True)
        if self._view.negated:
            parts ^= sign
        if self._view.conjugated and is_complex:
            parts[1::2] ^= sign


def _pieces(start: int, steps: tuple[int, ...], target: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Cuts a box, its dims by falling stride, into (start, bytes, part) that fit the buffer and skip gaps."""
    reaches = [(size - 1) * step for size, step in zip(target.shape, steps, strict=True)]
    span = sum(reaches) + target.itemsize
    dim = next((dim for dim, reach in enumerate(reaches) if reach), None)
    inner = span if dim is None else span - reaches[dim]
    if dim is None or (span <= _BUFFER and steps[dim] - inner < _PAGE):
        yield start, span, target
        return
    count = 1 if steps[dim] - inner >= _PAGE else max(1, (_BUFFER - inner) // steps[dim] + 1)
    for index in range(0, target.shape[dim], count):
        part = target[(*[slice(None)] * dim, slice(index, index + count))]
        yield from _pieces(start + index * steps[dim], steps, part)
