"""Runs the reads of a load plan: fetches their byte ranges, checks them, and puts the elements in place."""

from __future__ import annotations

import math
import mmap
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from xxhash import xxh3_64_digest

from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.stores.storage import DamageError, Reader, reading
from parakit.planning.byte_ranges import checksum_block
from parakit.planning.chunks import boxes_of_range
from parakit.planning.load_plan import LoadPlan, Read

if TYPE_CHECKING:
    from parakit.checkpoint.formats.reader import Backend

WINDOW = 1 << 20
"""Bytes moved at a time: few enough to be hashed while in cache, and a whole number of checksum blocks."""
SUM_BYTES = 8

_WORTH_READING_IN_PLACE = 32 << 10
_RAW_DTYPES = {size: np.dtype(f"u{size}" if size < 16 else "V16") for size in (1, 2, 4, 8, 16)}
_thread = threading.local()
_LOCKS: WeakKeyDictionary[Backend, threading.RLock] = WeakKeyDictionary()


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


class Fetch(NamedTuple):
    """One read of a plan, from the tensor stored as `name`, with the sink for the read's target shard."""

    name: str
    read: Read
    ranges: Sequence[tuple[int, int]]
    sink: Sink

    @classmethod
    def of(cls, plan: LoadPlan, read: Read, sink: Sink) -> Fetch:
        return cls(plan.stored_names[read.name], read, plan.byte_ranges(read), sink)


class _ChecksumError(Exception):
    pass


def raw_dtype(itemsize: int) -> np.dtype:
    """A dtype that copies elements of this size bit for bit."""
    return _RAW_DTYPES[itemsize]


def raw_array(shape: Sequence[int], itemsize: int) -> np.ndarray:
    return np.empty(shape, _RAW_DTYPES[itemsize])


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array, as flat bytes."""
    return array.reshape(-1).view(np.uint8).data


def block_sums(data: memoryview, block: int) -> bytes:
    """The checksums of consecutive blocks."""
    return b"".join(map(xxh3_64_digest, map(data.__getitem__, _blocks(len(data), block))))


@lru_cache(maxsize=256)
def _blocks(size: int, block: int) -> list[slice]:
    return [slice(start, start + block) for start in range(0, size, block)]


class Fetching:
    """Reads that are carried out one file after another, in the order of their bytes."""

    def __init__(self, checkpoint: Backend, fetches: Sequence[Fetch]) -> None:
        self._checkpoint = checkpoint
        self._by_file: dict[str, list[Fetch]] = defaultdict(list)
        self._places: dict[str, list[Place]] = {}
        checkpoint.prepare((item.name, item.read.chunk) for item in fetches)
        for item in fetches:
            self._by_file[checkpoint.file_of(item.name, item.read.chunk)].append(item)
        # A missing, truncated or swapped file is found here, before any data is read.
        for file, items in self._by_file.items():
            self._places[file] = [checkpoint.locate(item.name, item.read.chunk) for item in items]
        self.nbytes = sum([stop - start for item in fetches for start, stop in item.ranges])

    def run(self, progress: Progress) -> None:
        for file, items in self._by_file.items():
            path, by_reader = self._checkpoint.storage.path_of(file), defaultdict(list)
            for place, item in zip(self._places[file], items, strict=True):
                if place.gather is None:
                    by_reader[place.reader].append((place, item))
                else:
                    with place.reader, reading(path, repr(item.name)):
                        place.gather(item.read, item.sink)
                    progress.add(sum(stop - start for start, stop in item.ranges))
            for reader, placed in by_reader.items():
                placed.sort(key=lambda pair: pair[0].offset + pair[1].ranges[0][0])
                with reader:
                    reader.expect([(at.offset + a, at.offset + b) for at, it in placed for a, b in it.ranges])
                    for place, item in placed:
                        try:
                            _run(place, item, progress)
                        except (OSError, EOFError, _ChecksumError) as error:
                            _explain(error, path, item.name)


def fetch(checkpoint: Backend, fetches: Sequence[Fetch]) -> None:
    """Carries out reads at once."""
    with lock_of(checkpoint):
        Fetching(checkpoint, fetches).run(Progress("", 0, False))


def lock_of(checkpoint: Backend) -> threading.RLock:
    """Threads take turns at a checkpoint, or one would close a reader that another is using."""
    return _LOCKS.setdefault(checkpoint, threading.RLock())


def verify_chunk(checkpoint: Backend, name: str, chunk: int, place: Place, progress: Progress) -> None:
    """Reads one chunk and checks its sums."""
    size = math.prod(checkpoint.chunks(name).boxes.sizes[chunk].tolist()) * checkpoint.tensors[name].itemsize
    try:
        place.reader.expect([(place.offset, place.offset + size)])
        for start, stop in _windows([(0, size)]):
            _read(place, start, _scratch()[: stop - start], checksum_block(size))
            progress.add(stop - start)
    except (OSError, EOFError, _ChecksumError) as error:
        _explain(error, checkpoint.storage.path_of(checkpoint.file_of(name, chunk)), name)


def _explain(error: Exception, path: str, name: str) -> None:
    if isinstance(error, _ChecksumError):
        raise DamageError(f"{path} is damaged: {name!r} fails its checksum in {error}.") from None
    with reading(path, repr(name)):
        raise error


def _scratch() -> memoryview:
    if not hasattr(_thread, "scratch"):
        # Aligned: on some CPUs, a copy to 16 bytes past a page boundary is three times slower.
        _thread.scratch = memoryview(mmap.mmap(-1, WINDOW, flags=mmap.MAP_PRIVATE))
    return _thread.scratch


def _windows(ranges: Sequence[tuple[int, int]]) -> Iterable[tuple[int, int]]:
    if len(ranges) == 1 and ranges[0][1] - ranges[0][0] <= WINDOW:
        return ranges
    return ((at, min(at + WINDOW, stop)) for start, stop in ranges for at in range(start, stop, WINDOW))


def _read(place: Place, start: int, out: memoryview, block: int) -> None:
    place.reader.read_into(place.offset + start, out)
    if place.sums is not None and not place.sums.startswith(
        block_sums(out, block), start // block * SUM_BYTES
    ):
        first = place.offset + start
        raise _ChecksumError(f"bytes {first:,} to {first + len(out):,}")


def _run(place: Place, item: Fetch, progress: Progress) -> None:
    read, sink, ranges = item.read, item.sink, item.ranges
    cut = _Cut(read.source.sizes, read.source_offsets, read.target_offsets, read.sizes)
    itemsize = read.nbytes // math.prod(read.sizes)
    block = checksum_block(math.prod(cut.chunk_sizes) * itemsize)
    direct = _contiguous_target(cut, sink) if read.nbytes > _WORTH_READING_IN_PLACE else None
    if direct is not None and sum(stop - start for start, stop in ranges) == read.nbytes:
        # Nothing but wanted bytes: they go straight into the tensor.
        for start, stop in _windows(ranges):
            _read(place, start, direct[: stop - start], block)
            direct = direct[stop - start :]
            progress.add(stop - start)
        return

    scratch = _scratch()
    first = -1 if direct is None else _contiguous_start(cut) * itemsize
    for start, stop in _windows(ranges):
        if direct is not None and 0 <= first <= start and stop <= first + read.nbytes:
            _read(place, start, direct[start - first : stop - first], block)
        else:
            _read(place, start, scratch[: stop - start], block)
            for position, sizes, taken, given in _copies(cut, start // itemsize, stop // itemsize):
                sink[given] = np.ndarray(sizes, _RAW_DTYPES[itemsize], scratch, position * itemsize)[taken]
        progress.add(stop - start)


class _Cut(NamedTuple):
    """The geometry of a read, which tensors of one shape share."""

    chunk_sizes: tuple[int, ...]
    source_offsets: tuple[int, ...]
    target_offsets: tuple[int, ...]
    sizes: tuple[int, ...]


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
def _copies(cut: _Cut, start: int, stop: int) -> list[tuple[int, tuple[int, ...], Any, Any]]:
    """How to get what a read wants out of the chunk's elements from `start` to `stop`.

    Each entry is a box of them: its position and sizes, the index to take from it, and that in the target.
    """
    if not cut.sizes:
        return [(0, (), ..., ...)]
    copies, position = [], 0
    for offsets, sizes in boxes_of_range(cut.chunk_sizes, start, stop):
        taken, given = [], []
        dims = zip(offsets, sizes, cut.source_offsets, cut.sizes, cut.target_offsets, strict=True)
        for offset, size, wanted, wanted_size, target in dims:
            low, high = max(offset, wanted), min(offset + size, wanted + wanted_size)
            if low >= high:
                break
            taken.append(slice(low - offset, high - offset))
            given.append(slice(low - wanted + target, high - wanted + target))
        else:
            copies.append((position, sizes, tuple(taken), tuple(given)))
        position += math.prod(sizes)
    return copies
