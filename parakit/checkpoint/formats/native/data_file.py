"""One data file: a safetensors file whose header also has the place and the checksums of each chunk."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from parakit.checkpoint.formats.native.folder import data_file_name
from parakit.checkpoint.formats.native.manifest import VERSION, DataFile
from parakit.checkpoint.formats.safetensors.header import (
    MARKER_KEY,
    SHARDING_KEY,
    TAGS,
    encode_header,
    lay_out,
)
from parakit.checkpoint.io.checksums import SUM_BYTES, sum_stream
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.io.streams import Stream
from parakit.checkpoint.io.workers import threads_for
from parakit.checkpoint.stores.storage import Storage, Writer
from parakit.checkpoint.stores.threads import map_in_threads
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES
from parakit.planning.byte_ranges import checksum_block
from parakit.planning.save_plan import SavePlan

SUMS_KEY = "parakit_xxh3"
SAVE_KEY = "parakit_save"

_SMALL_FILE_BYTES, _SMALL_FILES_AT_ONCE = 4 << 20, 12


class Piece(NamedTuple):
    """One box of a tensor in a file."""

    name: str
    dtype: str
    box: Box
    nbytes: int


class Content(NamedTuple):
    """File number `slot` of a rank. `stream` gives the bytes of its pieces, the same on each call."""

    rank: int
    slot: int
    pieces: list[Piece]
    stream: Stream

    @property
    def nbytes(self) -> int:
        return sum([piece.nbytes for piece in self.pieces])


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


@dataclass(frozen=True)
class FileWriter:
    """Writes the data files of one save. `seeks_back` is the storage's answer to `can_seek_back`."""

    storage: Storage
    save_id: str
    fsync: bool
    progress: Progress
    seeks_back: bool = False
    threads: int = 1

    def write(self, contents: Sequence[Content]) -> list[DataFile]:
        """Small files go to a distant store side by side. For a large one, its parts do."""
        files = []
        for is_small, run in groupby(contents, lambda content: content.nbytes <= _SMALL_FILE_BYTES):
            at_once = min(self.storage.concurrency, _SMALL_FILES_AT_ONCE) if is_small else 1
            files += map_in_threads(self._write_file, list(run), at_once)
        return files

    def _write_file(self, content: Content) -> DataFile:
        name = data_file_name(self.save_id, content.rank, content.slot)
        sizes, header_with = [piece.nbytes for piece in content.pieces], self._header(content.pieces)
        header = header_with(bytes(sum(map(sums_length, sizes))))
        size, threads = len(header) + sum(sizes), threads_for(sum(sizes), len(sizes), self.threads)
        try:
            with self.storage.create(name, size=size, fsync=self.fsync) as writer:
                # A header comes first but holds the sums, so it is rewritten or needs a pass of its own.
                if self.seeks_back and writer.can_rewrite_start:
                    threads = threads if writer.can_write_anywhere else 1
                    header = header_with(self._write_data(writer, header, content.stream, sizes, threads))
                    writer.rewrite_start(header)
                else:
                    sums = sum_stream(content.stream, sizes, threads=threads)
                    header = header_with(sums)
                    if self._write_data(writer, header, content.stream, sizes, 1) != sums:
                        raise CheckpointError("A tensor changed while it was being saved. Use save_async.")
        except OSError as error:
            raise CheckpointError(
                f"Cannot write {self.storage.path_of(name)}: {error.strerror or error}."
            ) from error
        return DataFile(name, content.rank, content.slot, size, xxh3_64_hexdigest(header))

    def _write_data(
        self, writer: Writer, header: bytes, stream: Stream, sizes: list[int], threads: int
    ) -> bytes:
        def write(position: int, batch: Sequence[memoryview]) -> None:
            if threads > 1:
                writer.write_at(position, batch)
            else:
                writer.write(batch)
            self.progress.add(sum(map(len, batch)))

        writer.write([header])
        return sum_stream(stream, sizes, threads=threads, position=len(header), write=write)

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
