"""One data file: a safetensors file whose header also has the place and the checksums of each chunk."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64, xxh3_64_hexdigest

from parakit.checkpoint.formats.native.folder import data_file_name
from parakit.checkpoint.formats.native.manifest import VERSION, DataFile
from parakit.checkpoint.formats.safetensors.header import (
    MARKER_KEY,
    SHARDING_KEY,
    TAGS,
    encode_header,
    lay_out,
)
from parakit.checkpoint.io.fetching import SUM_BYTES, block_sums
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.stores.storage import Storage
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES
from parakit.planning.byte_ranges import checksum_block
from parakit.planning.save_plan import SavePlan

BATCH_BYTES = 128 << 10
"""Written at a time. Larger writes take larger pages of cache, which virtual machines are slow to supply."""
SUMS_KEY = "parakit_xxh3"
SAVE_KEY = "parakit_save"

Batches = Iterable[Sequence[memoryview]]
"""A stream of bytes. The memory of one batch may be reused once the next has been asked for."""
Stream = Callable[[int], Batches]
"""Gives the same bytes on each call. The argument, their place in the file, is a hint for `batched`."""


class Piece(NamedTuple):
    """One box of a tensor in a file."""

    name: str
    dtype: str
    box: Box
    nbytes: int


def stored_form(dtype: str, sizes: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape in a header. What the stock reader lacks is bytes, in one more dim."""
    return (dtype, sizes) if dtype in TAGS else ("uint8", (*sizes, ITEMSIZES[dtype]))


@lru_cache(maxsize=1024)
def sums_length(nbytes: int) -> int:
    """The bytes of a chunk's checksums."""
    return -(-nbytes // checksum_block(nbytes)) * SUM_BYTES


def pieces_by_slot(plan: SavePlan, rank: int, own: Iterable[Piece] = ()) -> dict[int, list[Piece]]:
    """The content of each of a rank's files, with the pieces `own` added to the first."""
    slots: dict[int, list[Piece]] = defaultdict(list)
    for write in plan.writes(rank):
        slots[write.slot].append(Piece(write.name, plan.tensors[write.name].dtype, write.box, write.nbytes))
    if rank == 0:
        # A tensor without elements has no chunk, but other readers should find its name.
        empty = ((name, plan.tensors[name]) for name in plan.divisions if 0 in plan.tensors[name].shape)
        slots[0] += [Piece(name, spec.dtype, Box.whole(spec.shape), 0) for name, spec in empty]
    for piece in own:
        slots[0].append(piece)
    # Wide elements first keeps every tensor aligned.
    return {slot: sorted(held, key=lambda piece: -ITEMSIZES[piece.dtype]) for slot, held in slots.items()}


def batched(buffers: Iterable[memoryview], position: int = 0) -> Batches:
    """Buffers as batches that end at round places of a file, if the first byte goes to `position`."""
    batch, room = list[memoryview](), BATCH_BYTES - position % BATCH_BYTES
    for data in buffers:
        while len(data) >= room:
            yield [*batch, data[:room]]
            batch, data, room = [], data[room:], BATCH_BYTES
        if len(data):
            batch.append(data)
            room -= len(data)
    if batch:
        yield batch


class Summer:
    """Sums the blocks of consecutive chunks, from a stream that may be cut anywhere."""

    def __init__(self, sizes: Iterable[int], block_of: Callable[[int], int] = checksum_block) -> None:
        self._sizes, self._block_of = filter(None, sizes), block_of
        self._sums: list[bytes] = []
        self._left = self._block = self._filled = 0
        self._partial = xxh3_64()

    def add(self, data: memoryview) -> None:
        while len(data):
            if not self._left:
                self._left = next(self._sizes)
                self._block = self._block_of(self._left)
            count = min(len(data), self._left)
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
            data = data[count:]

    def finish(self) -> bytes:
        if self._left or next(self._sizes, 0):
            raise CheckpointError("A tensor has fewer bytes than its shape says. Was it resized meanwhile?")
        return b"".join(self._sums)


@dataclass(frozen=True)
class FileWriter:
    """Writes the data files of one save."""

    storage: Storage
    save_id: str
    fsync: bool
    progress: Progress

    def write(self, rank: int, slot: int, pieces: list[Piece], stream: Stream) -> DataFile:
        """Writes one file. `stream` gives the bytes of the pieces."""
        name = data_file_name(self.save_id, rank, slot)
        sizes = [piece.nbytes for piece in pieces]
        header_with = self._header(pieces)
        # A header comes first but holds the sums, so it is either rewritten or needs a pass of its own.
        sums = bytes(sum(map(sums_length, sizes))) if self.storage.is_local else sum_stream(stream(0), sizes)
        header, summer = header_with(sums), Summer(sizes)
        size = len(header) + sum(sizes)
        try:
            with self.storage.create(name, size=size, fsync=self.fsync) as writer:
                writer.write([header])
                for batch in stream(len(header)):
                    writer.write(batch)
                    for data in batch:
                        summer.add(data)
                    self.progress.add(sum(map(len, batch)))
                if self.storage.is_local:
                    header = header_with(summer.finish())
                    writer.rewrite_start(header)
                elif summer.finish() != sums:
                    raise CheckpointError("A tensor changed while it was being saved. Use save_async.")
        except OSError as error:
            raise CheckpointError(
                f"Cannot write {self.storage.path_of(name)}: {error.strerror or error}."
            ) from error
        return DataFile(name, rank, slot, size, xxh3_64_hexdigest(header))

    def _header(self, pieces: list[Piece]) -> Callable[[bytes], bytes]:
        entries = lay_out((piece.name, *stored_form(piece.dtype, piece.box.sizes)) for piece in pieces)
        places = {
            piece.name: {"saved_offsets": piece.box.offsets + (0,) * (piece.dtype not in TAGS)}
            for piece in pieces
        }
        metadata = {
            MARKER_KEY: str(VERSION),
            SAVE_KEY: self.save_id,
            "format": "pt",
            SHARDING_KEY: msgspec.json.encode(places).decode(),
        }
        return lambda sums: encode_header(entries, {**metadata, SUMS_KEY: base64.b64encode(sums).decode()})


def sum_stream(stream: Batches, sizes: list[int], block_of: Callable[[int], int] = checksum_block) -> bytes:
    """The checksums of a whole stream of chunks of these sizes."""
    summer = Summer(sizes, block_of)
    for batch in stream:
        for data in batch:
            summer.add(data)
    return summer.finish()
