"""Runs the reads of a load plan: fetches their byte ranges, checks them, and puts the elements in place."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64_digest

from parakit.checkpoint.progress import Progress
from parakit.checkpoint.storage import DamageError, Reader, reading
from parakit.planning import chunks as _chunks
from parakit.planning.byte_ranges import checksum_block
from parakit.planning.load_plan import LoadPlan, Read

if TYPE_CHECKING:
    from parakit.checkpoint.base import Checkpoint

boxes_of_range = getattr(_chunks, "boxes_of_range", None) or _chunks._boxes_of_range
WINDOW = 512 << 10
"""Bytes moved at a time: few enough to be hashed while in cache, and a whole number of checksum blocks."""
SUM_BYTES = 8

_RAW_DTYPES = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}
_thread = threading.local()


class Place(NamedTuple):
    """A chunk starts at byte `offset` of `reader`. `sums` has the checksum of each of its blocks."""

    reader: Reader
    offset: int
    sums: bytes | None = None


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
    return np.dtype(_RAW_DTYPES[itemsize])


def raw_array(shape: Sequence[int], itemsize: int) -> np.ndarray:
    return np.empty(shape, _RAW_DTYPES[itemsize])


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array, as flat bytes."""
    return array.reshape(-1).view(np.uint8).data


def block_sums(data: memoryview, block: int) -> bytes:
    """The checksums of consecutive blocks."""
    if len(data) <= block:
        return xxh3_64_digest(data)
    return b"".join([xxh3_64_digest(data[start : start + block]) for start in range(0, len(data), block)])


def fetch(checkpoint: Checkpoint, fetches: Sequence[Fetch], progress: Progress | None = None) -> None:
    """Carries out reads one file after another, in the order of their bytes."""
    progress = progress or Progress("", 0, False)
    for file, items in _by_file(checkpoint, fetches).items():
        by_reader = defaultdict(list)
        for item in items:
            place = checkpoint.locate(item.name, item.read.chunk)
            by_reader[place.reader].append((place, item))
        for reader, placed in by_reader.items():
            placed.sort(key=lambda pair: pair[0].offset + pair[1].ranges[0][0])
            with reader:
                reader.expect([(at.offset + a, at.offset + b) for at, item in placed for a, b in item.ranges])
                for place, item in placed:
                    try:
                        _run(place, item, progress)
                    except (OSError, EOFError, _ChecksumError) as error:
                        _explain(error, checkpoint.storage.path_of(file), item.name)


def check_files(checkpoint: Checkpoint, fetches: Sequence[Fetch]) -> None:
    """Raises for a missing, truncated or swapped file, without reading any data."""
    for items in _by_file(checkpoint, fetches).values():
        for item in items:
            checkpoint.locate(item.name, item.read.chunk)


def _by_file(checkpoint: Checkpoint, fetches: Sequence[Fetch]) -> dict[str, list[Fetch]]:
    checkpoint.prepare((item.name, item.read.chunk) for item in fetches)
    by_file = defaultdict(list)
    for item in fetches:
        by_file[checkpoint.file_of(item.name, item.read.chunk)].append(item)
    return by_file


def verify_chunk(checkpoint: Checkpoint, name: str, chunk: int, place: Place, progress: Progress) -> None:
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
        _thread.scratch = np.empty(WINDOW, np.uint8).data
    return _thread.scratch


def _windows(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for first, last in ranges:
        for start in range(first, last, WINDOW):
            yield start, min(start + WINDOW, last)


def _read(place: Place, start: int, out: memoryview, block: int) -> None:
    place.reader.read_into(place.offset + start, out)
    if place.sums is not None and not place.sums.startswith(
        block_sums(out, block), start // block * SUM_BYTES
    ):
        first = place.offset + start
        raise _ChecksumError(f"bytes {first:,} to {first + len(out):,}")


def _run(place: Place, item: Fetch, progress: Progress) -> None:
    read, sink = item.read, item.sink
    itemsize = read.nbytes // math.prod(read.sizes)
    block = checksum_block(read.source.numel * itemsize)
    direct = _contiguous_target(read, sink)
    if direct is not None and sum(stop - start for start, stop in item.ranges) == read.nbytes:
        # Nothing but wanted bytes: they go straight into the tensor.
        for start, stop in _windows(item.ranges):
            _read(place, start, direct[: stop - start], block)
            direct = direct[stop - start :]
            progress.add(stop - start)
        return

    scratch = _scratch()
    elements = np.frombuffer(scratch, raw_dtype(itemsize))
    first = _contiguous_start(read) * itemsize if direct is not None else -1
    for start, stop in _windows(item.ranges):
        if direct is not None and 0 <= first <= start and stop <= first + read.nbytes:
            _read(place, start, direct[start - first : stop - first], block)
        else:
            _read(place, start, scratch[: stop - start], block)
            _scatter(elements, start // itemsize, stop // itemsize, read, sink)
        progress.add(stop - start)


def _contiguous_target(read: Read, sink: Sink) -> memoryview | None:
    """The memory that a read fills, if it is all of one piece."""
    if not isinstance(sink, np.ndarray):
        return None
    if read.sizes != sink.shape:
        sink = sink[tuple(slice(a, a + n) for a, n in zip(read.target_offsets, read.sizes, strict=True))]
    return bytes_of(sink) if sink.flags.c_contiguous else None


def _contiguous_start(read: Read) -> int:
    """The position in its chunk of a read's first element, or -1 if there are gaps between its elements."""
    first = last = 0
    for extent, offset, size in zip(read.source.sizes, read.source_offsets, read.sizes, strict=True):
        first, last = first * extent + offset, last * extent + offset + size - 1
    return first if last - first + 1 == math.prod(read.sizes) else -1


def _scatter(elements: np.ndarray, start: int, stop: int, read: Read, sink: Sink) -> None:
    """Copies what a read wants of the chunk's elements from `start` to `stop`, which `elements` holds."""
    if not read.sizes:
        sink[()] = elements[:1].reshape(())
        return
    position = 0
    for offsets, sizes in boxes_of_range(read.source.sizes, start, stop):
        count = math.prod(sizes)
        taken, given = [], []
        dims = zip(offsets, sizes, read.source_offsets, read.sizes, read.target_offsets, strict=True)
        for offset, size, wanted, wanted_size, target in dims:
            low, high = max(offset, wanted), min(offset + size, wanted + wanted_size)
            if low >= high:
                break
            taken.append(slice(low - offset, high - offset))
            given.append(slice(low - wanted + target, high - wanted + target))
        else:
            sink[tuple(given)] = elements[position : position + count].reshape(sizes)[tuple(taken)]
        position += count
