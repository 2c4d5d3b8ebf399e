"""The bytes that must be fetched to get a box out of a stored, row-major chunk."""

from __future__ import annotations

import numpy as np

from parakit.geometry.box_array import BoxArray, expand
from parakit.geometry.mesh import Ints

# Part of the checkpoint format: see checksum_block.
_SMALLEST_BLOCK, _LARGEST_BLOCK, _BLOCKS_PER_CHUNK = 4 << 10, 256 << 10, 128
_BLOCKS = np.array([_SMALLEST_BLOCK << n for n in range((_LARGEST_BLOCK // _SMALLEST_BLOCK).bit_length())])
# The disk delivers whole pages, so skipping less than one saves nothing.
_PAGE = 4096


def checksum_block(chunk_bytes: int) -> int:
    """The bytes that one checksum covers, counted from the start of a chunk of this size.

    It is the smallest power of two from 4 KiB to 256 KiB that cuts the chunk into at most 128 blocks,
    so that reading part of a small chunk does not mean reading all of it.
    """
    block = _SMALLEST_BLOCK
    while block < _LARGEST_BLOCK and block * _BLOCKS_PER_CHUNK < chunk_bytes:
        block *= 2
    return block


class Fetches:
    """The byte ranges of many reads. Read i wants the box `wanted[i]` of a chunk of `chunk_sizes[i]`.

    A read is one range from its first byte to its last, unless the gaps between its rows are worth
    skipping. With checksums, each range is widened to whole blocks.
    """

    def __init__(self, chunk_sizes: Ints, wanted: BoxArray, itemsize: int, checksummed: bool) -> None:
        count, ndim = chunk_sizes.shape
        extents = np.full((count, ndim + 1), itemsize)
        spans = extents.copy()
        for dim in reversed(range(ndim)):
            extents[:, dim] = extents[:, dim + 1] * chunk_sizes[:, dim]
            spans[:, dim] = spans[:, dim + 1] + extents[:, dim + 1] * (wanted.sizes[:, dim] - 1)
        self._checksummed = checksummed
        self._chunk_bytes, self._strides = extents[:, 0], extents[:, 1:]
        self._blocks = _BLOCKS[(_BLOCKS[:-1] * _BLOCKS_PER_CHUNK).searchsorted(self._chunk_bytes)]
        # Gaps only grow towards the outer dims, so the dims to step through are the first few.
        stepped = self._strides - spans[:, 1:] >= (2 * self._blocks[:, None] if checksummed else _PAGE)
        self._steps = np.where(stepped, wanted.sizes, 1)
        self._lengths = spans[np.arange(count), stepped.sum(axis=1)]
        self._starts = (wanted.offsets * self._strides).sum(axis=1)

    def ranges(self, reads: Ints) -> tuple[Ints, Ints, Ints]:
        """The ranges of these reads, ascending and disjoint within each: (read, start, stop)."""
        starts = self._starts[reads]
        for dim in range(self._steps.shape[1]):
            parent, step = expand(self._steps[reads, dim])
            reads = reads[parent]
            starts = starts[parent] + step * self._strides[reads, dim]
        stops = starts + self._lengths[reads]
        if self._checksummed:
            blocks = self._blocks[reads]
            starts = starts // blocks * blocks
            stops = np.minimum(-(-stops // blocks) * blocks, self._chunk_bytes[reads])
        return reads, starts, stops

    def nbytes(self) -> Ints:
        """The bytes that each read fetches."""
        if not self._checksummed:
            return self._steps.prod(axis=1) * self._lengths
        totals = np.zeros_like(self._starts)
        reads, starts, stops = self.ranges(np.arange(len(totals)))
        np.add.at(totals, reads, stops - starts)
        return totals
