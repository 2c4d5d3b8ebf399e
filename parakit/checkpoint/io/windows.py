"""One read of a load plan as windows of bytes, each of which is fetched, checked and put in place."""

from __future__ import annotations

import math
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from parakit.checkpoint.io.checksums import SUM_BYTES, block_sums
from parakit.checkpoint.stores.storage import Reader
from parakit.planning.byte_ranges import checksum_block
from parakit.planning.chunks import boxes_of_range
from parakit.planning.load_plan import LoadPlan, Read

WINDOW = 1 << 20
"""Bytes moved at a time: few enough to be hashed while in cache, and a whole number of checksum blocks."""
DEVICE_WINDOW = 4 << 20
"""The same for a GPU, where the Python around each copy costs more than the cache saves."""

_RAW_DTYPES = {size: np.dtype(f"u{size}" if size < 16 else "V16") for size in (1, 2, 4, 8, 16)}
_WORTH_READING_IN_PLACE = 32 << 10
_ALIGNMENT = max(_RAW_DTYPES)
_thread = threading.local()


class Place(NamedTuple):
    """A chunk starts at byte `offset` of `reader`. `sums` has the checksum of each of its blocks.

    A chunk that is not row-major has a `gather` function, which copies a read out of it instead.
    """

    reader: Reader
    offset: int
    sums: bytes | None = None
    gather: Callable[[Read, Sink], None] | None = None


class Sink(Protocol):
    """Takes raw elements for a target shard. A numpy array is the simplest one."""

    def __setitem__(self, index: Any, values: np.ndarray, /) -> None: ...


class DeviceSink:
    """A Sink that is not in host memory."""


class Fetch(NamedTuple):
    """One read of a plan, from the tensor stored as `name`, with the sink for the read's target shard."""

    name: str
    read: Read
    ranges: Sequence[tuple[int, int]]
    sink: Sink

    @classmethod
    def of(cls, plan: LoadPlan, read: Read, sink: Sink) -> Fetch:
        return cls(plan.stored_names[read.name], read, plan.byte_ranges(read), sink)


class ChecksumError(Exception):
    """Its text names the tensor and the bytes."""


def raw_dtype(itemsize: int) -> np.dtype:
    """A dtype that copies elements of this size bit for bit."""
    return _RAW_DTYPES[itemsize]


def raw_array(shape: Sequence[int], itemsize: int) -> np.ndarray:
    return np.empty(shape, _RAW_DTYPES[itemsize])


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array, as flat bytes."""
    return array.reshape(-1).view(np.uint8).data


class Window(NamedTuple):
    """The bytes from `start` to `stop` of a chunk, which begin at `offset` of its file.

    They go straight into `direct`. Or else the elements that `cut` names go into `sink`, if there is one.
    """

    offset: int
    start: int
    stop: int
    name: str
    sums: bytes | None
    block: int
    direct: memoryview | None = None
    cut: _Cut | None = None
    sink: Sink | None = None

    @property
    def end(self) -> int:
        return self.offset + self.stop - self.start


def windows_of(place: Place, item: Fetch) -> list[Window]:
    name, read, ranges, sink = item
    cut, block, first = _geometry(read.source.sizes, *read[3:7])
    offset, sums = place.offset, place.sums
    if read.nbytes <= _WORTH_READING_IN_PLACE or (direct := _contiguous_target(cut, sink)) is None:
        return [Window(offset + a, a, b, name, sums, block, None, cut, sink) for a, b in _on_grid(ranges)]
    windows, done = [], 0
    is_all_wanted = sum(stop - start for start, stop in ranges) == read.nbytes
    for start, stop in _on_grid(ranges):
        at = done if is_all_wanted else start - first
        fits = is_all_wanted or (0 <= first <= start and stop <= first + read.nbytes)
        target = direct[at : at + stop - start] if fits else None
        windows.append(Window(offset + start, start, stop, name, sums, block, target, cut, sink))
        done += stop - start
    return windows


def windows_to_check(place: Place, name: str, nbytes: int) -> list[Window]:
    """Those that read a whole chunk and keep nothing."""
    block = checksum_block(nbytes)
    return [Window(place.offset + a, a, b, name, place.sums, block) for a, b in _on_grid([(0, nbytes)])]


def widened(windows: list[Window]) -> list[Window]:
    """The same bytes, with neighbours that go to one place on a device joined."""
    joined: list[Window] = []
    for window in windows:
        last = joined[-1] if joined and isinstance(window.sink, DeviceSink) else None
        is_next = last and last.sink is window.sink and (last.cut, last.end) == (window.cut, window.offset)
        if last and is_next and last.stop == window.start and window.stop - last.start <= DEVICE_WINDOW:
            joined[-1] = last._replace(stop=window.stop)
        else:
            joined.append(window)
    return joined


def batches_of(windows: list[Window]) -> Iterator[list[Window]]:
    """Windows that one read can fetch: small ones that follow each other without a gap, or else just one."""
    batch, first, end = list[Window](), 0, -1
    for window in windows:
        offset, start, stop, _, _, _, direct, _, _ = window
        size = stop - start
        if offset != end or direct is not None or end + size - first > WINDOW or (end - first) % _ALIGNMENT:
            if batch:
                yield batch
            batch, first = [], offset
        batch.append(window)
        end = offset + size if direct is None else -1
    if batch:
        yield batch


def carry_out(batch: list[Window], read_into: Callable[[int, memoryview], None]) -> int:
    """Reads, checks and places one batch, and returns its size."""
    first, last = batch[0].offset, batch[-1]
    held = _scratch()[: last.end - first] if last.direct is None else last.direct
    read_into(first, held)
    for offset, start, stop, name, sums, block, direct, cut, sink in batch:
        data = held[offset - first : offset - first + stop - start]
        if sums is not None and not sums.startswith(block_sums(data, block), start // block * SUM_BYTES):
            raise ChecksumError(f"{name!r} fails its checksum in bytes {offset:,} to {offset + len(data):,}")
        if direct is None and sink is not None:
            for position, sizes, dtype, taken, given in _copies(cut, start, stop):
                sink[given] = np.ndarray(sizes, dtype, data, position)[taken]
    return len(held)


def _scratch() -> memoryview:
    try:
        return _thread.scratch
    except AttributeError:
        # Aligned: on some CPUs, a copy to 16 bytes past a page boundary is three times slower.
        _thread.scratch = memoryview(mmap.mmap(-1, DEVICE_WINDOW, flags=mmap.MAP_PRIVATE))
        return _thread.scratch


def _on_grid(ranges: Sequence[tuple[int, int]]) -> Iterable[tuple[int, int]]:
    """Cut at the multiples of WINDOW, so that all ranks cut a chunk alike."""
    return ranges if len(ranges) == 1 and ranges[0][1] <= WINDOW else _cut_on_grid(ranges)


def _cut_on_grid(ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for start, stop in ranges:
        for cell in range(start - start % WINDOW, stop, WINDOW):
            yield max(cell, start), min(cell + WINDOW, stop)


class _Cut(NamedTuple):
    """The geometry of a read, which tensors of one shape share."""

    chunk_sizes: tuple[int, ...]
    source_offsets: tuple[int, ...]
    target_offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    itemsize: int


@lru_cache(maxsize=2048)
def _geometry(
    chunk_sizes: tuple[int, ...],
    source_offsets: tuple[int, ...],
    target_offsets: tuple[int, ...],
    sizes: tuple[int, ...],
    nbytes: int,
) -> tuple[_Cut, int, int]:
    """A read's cut, its chunk's checksum block, and its first byte there: negative if it has gaps."""
    cut = _Cut(chunk_sizes, source_offsets, target_offsets, sizes, nbytes // math.prod(sizes))
    return cut, checksum_block(math.prod(chunk_sizes) * cut.itemsize), _contiguous_start(cut) * cut.itemsize


def _contiguous_target(cut: _Cut, sink: Sink) -> memoryview | None:
    """The memory that a read fills, if it is all of one piece."""
    if not isinstance(sink, np.ndarray):
        return None
    if cut.sizes != sink.shape:
        sink = sink[tuple([slice(a, a + n) for a, n in zip(cut.target_offsets, cut.sizes, strict=True)])]
    return bytes_of(sink) if sink.flags.c_contiguous else None


def _contiguous_start(cut: _Cut) -> int:
    """The position in its chunk of a read's first element, or -1 if there are gaps between its elements."""
    first = last = 0
    for extent, offset, size in zip(cut.chunk_sizes, cut.source_offsets, cut.sizes, strict=True):
        first, last = first * extent + offset, last * extent + offset + size - 1
    return first if last - first + 1 == math.prod(cut.sizes) else -1


@lru_cache(maxsize=2048)
def _copies(cut: _Cut, start: int, stop: int) -> list[tuple[int, tuple[int, ...], np.dtype, Any, Any]]:
    """How to get what a read wants out of the chunk's bytes from `start` to `stop`.

    Each entry is a box of them: its position, sizes and dtype, the index to take, and that in the target.
    """
    dtype = _RAW_DTYPES[cut.itemsize]
    if not cut.sizes:
        return [(0, (), dtype, ..., ...)]
    copies, position = [], 0
    for offsets, sizes in boxes_of_range(cut.chunk_sizes, start // cut.itemsize, stop // cut.itemsize):
        taken, given = [], []
        dims = zip(offsets, sizes, cut.source_offsets, cut.sizes, cut.target_offsets, strict=True)
        for offset, size, wanted, wanted_size, target in dims:
            low, high = max(offset, wanted), min(offset + size, wanted + wanted_size)
            if low >= high:
                break
            taken.append(slice(low - offset, high - offset))
            given.append(slice(low - wanted + target, high - wanted + target))
        else:
            copies.append((position, sizes, dtype, tuple(taken), tuple(given)))
        position += math.prod(sizes) * cut.itemsize
    return copies
