"""Reads safetensors: one file, the files of a Hugging Face folder, or DCP's shards."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from parakit.checkpoint.fetching import Place
from parakit.checkpoint.foreign.crc import CrcReader
from parakit.checkpoint.foreign.foreign_checkpoint import ForeignCheckpoint, Located, Piece
from parakit.checkpoint.header import MARKER_KEY, SHARDING_KEY, Header, read_header
from parakit.checkpoint.limits import is_too_deep
from parakit.checkpoint.storage import DamageError, Storage
from parakit.errors import CheckpointError

TIES_KEY = "tied_weights"
"""In the metadata of an export: each name that was left out, and the name of the tensor that it shares."""
SHARD_NAME = re.compile(r"shard-(\d{1,6})-.*\.safetensors")


class _Sharding(msgspec.Struct):
    saved_offsets: tuple[int, ...]


def saved_offsets(header: Header) -> dict[str, tuple[int, ...]]:
    """Where in its whole tensor each entry lies. Raises ValueError for nonsense."""
    if SHARDING_KEY not in header.metadata:
        return {name: (0,) * len(entry.shape) for name, entry in header.entries.items()}
    listed = _decode(header.metadata[SHARDING_KEY], dict[str, _Sharding])
    for name, entry in header.entries.items():
        if name not in listed or len(listed[name].saved_offsets) != len(entry.shape):
            raise ValueError(f"its {SHARDING_KEY} has no fitting offsets for {name!r}")
    return {name: listed[name].saved_offsets for name in header.entries}


def _decode(text: str, kind: type[dict]) -> dict:
    if is_too_deep(text.encode()):
        raise ValueError("its metadata is nested too deeply")
    return msgspec.json.decode(text, type=kind)


class SafetensorsCheckpoint(ForeignCheckpoint):
    format = "safetensors"

    def __init__(self, storage: Storage, files: Sequence[str], *, as_folder: bool = False) -> None:
        super().__init__(storage, None if as_folder else files[0])
        pieces: dict[str, list[Piece]] = defaultdict(list)
        dtypes: dict[str, str] = {}
        ties: dict[str, str] = {}
        world_size = 1
        for file in files:
            shard = SHARD_NAME.fullmatch(file)
            rank = max(0, int(shard[1]) - 1) if shard else 0
            world_size = max(world_size, rank + 1)
            with self._opened(file) as reader:
                header = self._header(reader, file)
                ties |= _decode(header.metadata.get(TIES_KEY, "{}"), dict[str, str])
                for name, offsets in saved_offsets(header).items():
                    entry = header.entries[name]
                    if dtypes.setdefault(name, entry.dtype) != entry.dtype or (pieces[name] and not shard):
                        raise CheckpointError(
                            f"{name!r} is in both {pieces[name][0].file} and {file} of {storage.location}, "
                            "so they are not one checkpoint. Open one of the files by its own path."
                        )
                    pieces[name].append(
                        Piece(offsets, entry.shape, rank, file, header.size + entry.data_offsets[0])
                    )
        for name, found in pieces.items():
            try:
                # The shards do not record the whole shape: it is as far as they reach.
                ends = (map(int.__add__, piece.offsets, piece.sizes) for piece in found)
                self._add(name, dtypes[name], tuple(map(max, zip(*ends, strict=True))), found, world_size)
            except (ValueError, OverflowError) as error:
                raise DamageError(
                    f"Cannot read {self.path}: {error}. A file is missing, or is left from another save."
                ) from None
        for alias, name in ties.items():
            if name in pieces and alias not in pieces:
                self._tie(alias, name)

    def _header(self, reader: CrcReader, file: str) -> Header:
        header = read_header(reader, self.storage.path_of(file))
        if MARKER_KEY in header.metadata:
            raise CheckpointError(
                f"{self.storage.path_of(file)} is one data file of a parakit checkpoint, and may hold only "
                "parts of tensors. Open the folder that has its manifest; without one, the save did not "
                "finish."
            )
        return header

    def _find(self, reader: CrcReader, name: str, piece: Piece) -> Located:
        return Located(Place(reader, piece.where))

    def stray_files(self) -> list[str]:
        if self._file:
            return []
        return sorted(
            file
            for file in self.storage.entries()
            if file.endswith(".safetensors") and file not in self._readers
        )
