"""Reads DCP folders that were saved with `use_collectives=False`: each rank wrote all that it had."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from typing import Any

from parakit.checkpoint.formats.crc import CrcReader
from parakit.checkpoint.formats.dcp.metadata import Extent, Metadata, TensorEntry
from parakit.checkpoint.formats.dcp.reader import DcpCheckpoint, read_value
from parakit.checkpoint.formats.foreign_checkpoint import Located, Piece
from parakit.checkpoint.formats.torch_save.archive import Archive
from parakit.checkpoint.formats.torch_save.zips import crc32
from parakit.checkpoint.io.fetching import WINDOW
from parakit.checkpoint.stores.storage import Storage
from parakit.checkpoint.tree.nodes import SavedPerRank
from parakit.errors import CheckpointError

RANK_METADATA = re.compile(r"__(\d{1,6})\.metadata")


class UncoordinatedDcpCheckpoint(DcpCheckpoint):
    """Nothing compared the ranks' copies of an entry when they were saved, so that is done on reading."""

    def __init__(self, storage: Storage, world_size: int) -> None:
        self._world_size = world_size
        self._copies: dict[tuple[str, tuple[int, ...] | None], dict[int, Extent]] = defaultdict(dict)
        super().__init__(storage)

    def _metadata(self) -> Metadata:
        merged = Metadata({}, {})
        for rank in range(self._world_size):
            file = f"__{rank}.metadata"
            entries, paths = self._read_metadata(file)
            merged.paths.update(paths)
            with self._parsing(file):
                for name, entry in entries.items():
                    first = merged.entries.setdefault(name, entry)
                    if isinstance(entry, Extent) and isinstance(first, Extent):
                        self._copies[name, None][rank] = entry
                    elif (
                        isinstance(entry, TensorEntry)
                        and isinstance(first, TensorEntry)
                        and entry[:2] == first[:2]
                    ):
                        for box, extent in entry.chunks.items():
                            first.chunks.setdefault(box, extent)
                            self._copies[name, box[0]][rank] = extent
                    else:
                        raise ValueError(f"it gives {name!r} another shape or type than a lower rank does")
        return merged

    def _find(self, reader: CrcReader, name: str, piece: Piece) -> Located:
        copies = self._copies[name, piece.offsets]
        if len(copies) > 1 and len({self._sum(name, piece, extent) for extent in copies.values()}) > 1:
            raise CheckpointError(
                f"The ranks that saved {self.path} had different values for {name!r}, so none stands for "
                f"all. Leave it out, with rename={{{name!r}: None}} in load or exclude={name!r} in convert."
            )
        return super()._find(reader, name, piece)

    def _sum(self, name: str, piece: Piece, extent: Extent) -> int:
        with self._opened(extent.file, name) as reader:
            (_, offset, *_), span = super()._find(
                reader, name, piece._replace(file=extent.file, where=extent)
            )
            if span and span.crc:
                return span.crc
            start, size = span[:2] if span else (offset, math.prod(piece.sizes) * self.tensors[name].itemsize)
            crc = 0
            for first in range(start, start + size, WINDOW):
                crc = crc32(reader.read(first, min(WINDOW, start + size - first)), crc)
            return crc

    def _read_values(self) -> dict[str, Any]:
        """A value that differs between ranks, such as a data loader's position, becomes a PerRank."""
        values = {}
        for name in self._values:
            by_rank, versions = SavedPerRank(), set()
            by_rank.world_size = self._world_size
            for rank, extent in self._copies[name, None].items():
                with self._opened(extent.file, name) as reader:
                    archive = Archive(reader, extent.start, extent.length)
                    by_rank[rank] = read_value(reader, name, archive)
                    versions.add((archive.pickle, *archive.used_sums()))
            values[name] = by_rank if len(versions) > 1 else next(iter(by_rank.values()))
        return values
