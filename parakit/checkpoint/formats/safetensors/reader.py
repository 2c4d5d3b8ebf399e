"""Reads safetensors: one file, the files of a Hugging Face folder, or DCP's shards."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from parakit.checkpoint.formats.crc import CrcReader
from parakit.checkpoint.formats.foreign_checkpoint import ForeignCheckpoint, Located, Piece
from parakit.checkpoint.formats.safetensors.header import MARKER_KEY, SHARDING_KEY, Header, read_header
from parakit.checkpoint.io.fetching import Place
from parakit.checkpoint.stores.storage import DamageError, Storage
from parakit.checkpoint.tree.limits import is_too_deep
from parakit.errors import CheckpointError

TIES_KEY = "tied_weights"
"""In the metadata of an export: each name that was left out, and the name of the tensor that it shares."""
SHARD_NAME = re.compile(r"shard-(\d{1,6})-.*\.safetensors")
_SHARD_OF_SERIES = re.compile(r"shard-(\d{1,6})-model-(\d{1,6})-of-(\d{1,6})\.safetensors")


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
        self._check_series(files, pieces)

    def _check_series(self, files: Sequence[str], pieces: dict[str, list[Piece]]) -> None:
        """Finds missing shards that leave no gap in a tensor. DCP writes no file that would be empty."""
        matches = filter(None, map(_SHARD_OF_SERIES.fullmatch, files))
        numbers = {match[0]: (int(match[1]), int(match[2]), int(match[3])) for match in matches}
        if len(numbers) != len(files):
            return
        last, _, count = map(max, zip(*numbers.values(), strict=True))
        shards_of: dict[int, set[int]] = defaultdict(set)
        for shard, part, _ in numbers.values():
            shards_of[part].add(shard)
        shards = {shard for shard, _, _ in numbers.values()}
        absent = [f"shard-{shard:05d}-*" for shard in range(1, last) if shard not in shards]
        absent += [f"*-{part:05d}-of-{count:05d}" for part in range(1, count + 1) if part not in shards_of]
        # Pipeline stages write different parts, so only ranks that share a tensor are expected to be alike.
        spans_all = any(len(found) == last for found in pieces.values())
        for name, found in pieces.items() if spans_all else ():
            part = numbers[found[0].file][1]
            is_even = len({piece.sizes for piece in found}) == 1
            if last in shards_of[part] or len(found) != last - 1 or not is_even:
                continue
            stem = f"shard-{last:05d}-model-{part:05d}-of-{count:05d}"
            if len(found) > 1:
                raise DamageError(
                    f"{self.storage.path_of(f'{stem}.safetensors')} is missing: every other rank has a piece "
                    f"of {name!r}. Copy that file too, or use an earlier checkpoint."
                )
            absent.append(stem)  # One piece may also be all of a replicated tensor.
        if absent:
            listed = ", ".join(f"{stem}.safetensors" for stem in list(dict.fromkeys(absent))[:3])
            warnings.warn(
                f"{self.path} may be incomplete: it has no {listed}. Unless DCP had nothing to write there, "
                "tensors are missing or cut short.",
                stacklevel=1,
            )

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
