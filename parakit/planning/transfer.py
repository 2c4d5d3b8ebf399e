"""The overlaps between one tensor's saved chunks and its new shards."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from parakit.geometry.box_array import BoxArray, expand, overlaps
from parakit.geometry.mesh import Ints
from parakit.geometry.shards import Shards
from parakit.planning.byte_ranges import Fetches


class Transfer:
    """Piece i, the box `pieces[i]`, goes from chunk `chunk_of[i]` to all holders of shard `shard_of[i]`.

    Pieces are ordered by shard, then by chunk. Tensors that are cut alike share one Transfer.
    """

    def __init__(self, chunks: BoxArray, shards: Shards, itemsize: int, checksummed: bool) -> None:
        self.chunks, self.shards = chunks, shards
        self.chunk_of, self.shard_of, self.pieces = overlaps(chunks, shards.boxes)
        self._itemsize, self._checksummed = itemsize, checksummed
        self._bounds = self.shard_of.searchsorted(np.arange(len(shards.boxes) + 1))
        self._ranges: dict[int, tuple[tuple[int, int], ...]] = {}

    @cached_property
    def in_chunk(self) -> BoxArray:
        """Each piece in the coordinates of its chunk."""
        return BoxArray(self.pieces.offsets - self.chunks.offsets[self.chunk_of], self.pieces.sizes)

    @cached_property
    def in_shard(self) -> BoxArray:
        """Each piece in the coordinates of its shard."""
        return BoxArray(self.pieces.offsets - self.shards.boxes.offsets[self.shard_of], self.pieces.sizes)

    @cached_property
    def bytes_needed(self) -> Ints:
        """The stored bytes of each piece."""
        return self.pieces.numels * self._itemsize

    @cached_property
    def bytes_read(self) -> Ints:
        """The bytes fetched for each piece, with short gaps and the rest of its checksum blocks."""
        return self._fetches.nbytes()

    def byte_ranges(self, piece: int) -> tuple[tuple[int, int], ...]:
        """The (start, stop) ranges of its chunk that are fetched for one piece."""
        ranges = self._ranges.get(piece)
        if ranges is None:
            _, starts, stops = self._fetches.ranges(np.array([piece]))
            ranges = tuple(zip(starts.tolist(), stops.tolist(), strict=True))
            if len(ranges) == 1:  # long lists are cheap to make, for their length, and costly to keep
                self._ranges[piece] = ranges
        return ranges

    def pieces_of(self, shard: int) -> range:
        """The pieces that fill one shard."""
        return range(self._bounds[shard], self._bounds[shard + 1])

    def deliveries(self) -> tuple[Ints, Ints]:
        """Every (piece, rank that reads it)."""
        piece, replica = expand(self.shards.replica_counts[self.shard_of])
        return piece, self.shards.ranks[self.shards.first_holders[self.shard_of[piece]] + replica]

    def sum_by_rank(self, per_piece: Ints, world_size: int) -> Ints:
        """For each rank, the sum of `per_piece` over the pieces that it reads."""
        running = np.concatenate([[0], np.cumsum(per_piece)])
        return self.shards.sum_by_rank(np.diff(running[self._bounds]), world_size)

    def add_traffic(self, matrix: Ints, row_of_chunk: Ints, column_of_rank: Ints, times: int) -> None:
        """Adds the bytes of each piece, `times` over, at its chunk's row and each of its readers' columns."""
        # Merge within each side first: pieces times replicas can be the square of the world size.
        shards, (rows, columns) = self.shards, matrix.shape
        sent, index = np.unique(self.shard_of * rows + row_of_chunk[self.chunk_of], return_inverse=True)
        sent_bytes = np.zeros_like(sent)
        np.add.at(sent_bytes, index, self.bytes_needed * times)
        held, copies = np.unique(shards.indices * columns + column_of_rank[shards.ranks], return_counts=True)
        counts = np.bincount(held // columns, minlength=len(shards.boxes))
        left, step = expand(counts[sent // rows])
        right = (np.cumsum(counts) - counts)[sent[left] // rows] + step
        np.add.at(matrix, (sent[left] % rows, held[right] % columns), sent_bytes[left] * copies[right])

    @cached_property
    def _fetches(self) -> Fetches:
        return Fetches(self.chunks.sizes[self.chunk_of], self.in_chunk, self._itemsize, self._checksummed)
