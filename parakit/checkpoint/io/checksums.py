"""The checksums of blocks, from streams that several threads share out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

from xxhash import xxh3_64, xxh3_64_digest

from parakit.checkpoint.io.streams import Extents, Stream
from parakit.checkpoint.stores.threads import map_in_threads
from parakit.errors import CheckpointError
from parakit.planning.byte_ranges import checksum_block

SUM_BYTES = 8
SEGMENT_BYTES = 32 << 20
"""What one thread takes of a stream at a time."""


def block_sums(data: memoryview, block: int) -> bytes:
    """The checksums of consecutive blocks."""
    if len(data) <= block:
        return xxh3_64_digest(data)
    return b"".join(map(xxh3_64_digest, map(data.__getitem__, _blocks(len(data), block))))


@lru_cache(maxsize=256)
def _blocks(size: int, block: int) -> list[slice]:
    return [slice(start, start + block) for start in range(0, size, block)]


def sum_stream(
    stream: Stream,
    sizes: Sequence[int],
    *,
    threads: int = 1,
    block_of: Callable[[int], int] = checksum_block,
    position: int = 0,
    write: Callable[[int, Sequence[memoryview]], None] | None = None,
) -> bytes:
    """The checksums of all blocks of chunks of these sizes.

    `write` gets each batch with its place in a file, where the stream starts at `position`. With one
    thread, it gets them in order.
    """
    extents, blocks = Extents(sizes), {size: block_of(size) for size in set(sizes)}
    cuts = {0, extents.nbytes}
    for cut in range(0, extents.nbytes, SEGMENT_BYTES) if threads > 1 else ():
        index = extents.index_at(cut)
        cuts.add(cut - (cut - extents.bounds[index]) % blocks[sizes[index]])

    def sum_segment(segment: tuple[int, int]) -> bytes:
        summer = _Summer((stop - start, blocks[sizes[at]]) for at, start, stop in extents.within(*segment))
        place = position + segment[0]
        for batch in stream(*segment, place):
            if write is not None:
                write(place, batch)
            for data in batch:
                summer.add(data)
                place += len(data)
        return summer.finish()

    return b"".join(map_in_threads(sum_segment, list(pairwise(sorted(cuts))), threads))


class _Summer:
    """Sums consecutive runs of (bytes, block size), from a stream that may be cut anywhere."""

    def __init__(self, runs: Iterable[tuple[int, int]]) -> None:
        self._runs = iter(runs)
        self._sums: list[bytes] = []
        self._left = self._block = self._filled = 0
        self._partial = xxh3_64()

    def add(self, data: memoryview) -> None:
        while size := len(data):
            if not self._left:
                self._left, self._block = next(self._runs)
            count = min(size, self._left)
            if not self._filled and (count == self._left or count >= self._block):
                count -= 0 if count == self._left else count % self._block
                self._sums.append(block_sums(data[:count], self._block))
            else:
                count = min(count, self._block - self._filled)
                self._partial.update(data[:count])
                self._filled += count
                if self._filled == self._block or count == self._left:
                    self._sums.append(self._partial.digest())
                    self._partial.reset()
                    self._filled = 0
            self._left -= count
            if count == size:
                return
            data = data[count:]

    def finish(self) -> bytes:
        if self._left or next(self._runs, None):
            raise CheckpointError("A tensor has fewer bytes than its shape says. Was it resized meanwhile?")
        return b"".join(self._sums)
