"""Reads the folders of torch's distributed checkpoints (DCP), Megatron-LM's among them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from xxhash import xxh3_64_hexdigest

from parakit.checkpoint.formats.crc import CrcReader
from parakit.checkpoint.formats.dcp.metadata import Extent, Metadata, nest, parse_metadata
from parakit.checkpoint.formats.foreign_checkpoint import ForeignCheckpoint, Located, Piece
from parakit.checkpoint.formats.paths import MEGATRON_VALUES
from parakit.checkpoint.formats.safetensors.header import Header, parse_header
from parakit.checkpoint.formats.safetensors.reader import saved_offsets
from parakit.checkpoint.formats.torch_save.allow_list import Builder, Path
from parakit.checkpoint.formats.torch_save.archive import Archive, view_of
from parakit.checkpoint.formats.torch_save.strided import Strided, locate_view
from parakit.checkpoint.formats.torch_save.unpickling import Inert
from parakit.checkpoint.formats.torch_save.zips import MAGIC, end_ranges
from parakit.checkpoint.io.fetching import Place, raw_array
from parakit.checkpoint.stores.storage import Storage, UnsupportedError
from parakit.checkpoint.tree.limits import MAX_HEADER_BYTES, MAX_MANIFEST_BYTES
from parakit.checkpoint.tree.nodes import Stored
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES

METADATA = ".metadata"
SUFFIX = ".distcp"
OWN_FILES = re.compile(r"(__\d+)?\.metadata(\.tmp)?|__\d+_\d+\.distcp")
_RANK = re.compile(r"__(\d{1,6})[_.]")
_MOST_METADATA_BYTES = 4 * MAX_MANIFEST_BYTES


class DcpCheckpoint(ForeignCheckpoint):
    """Each chunk is a `torch.save` zip inside a file, or an entry of the safetensors that end the file."""

    format = "dcp"

    def __init__(self, storage: Storage, *, is_megatron: bool = False) -> None:
        super().__init__(storage)
        self._is_megatron = is_megatron
        self._headers: dict[tuple[str, int], tuple[Header, dict[str, tuple[int, ...]]]] = {}
        entries, self._paths = self._metadata()
        with self._parsing(METADATA):
            self._names = list(entries)
            self._values = {name: entry for name, entry in entries.items() if isinstance(entry, Extent)}
            tensors = {name: entry for name, entry in entries.items() if not isinstance(entry, Extent)}
            files = {extent.file for entry in tensors.values() for extent in entry.chunks.values()}
            files |= {extent.file for extent in self._values.values()}
            ranks = {file: rank_of(file) for file in files}
            world_size = max(ranks.values(), default=0) + 1
            for name, (dtype, shape, chunks) in tensors.items():
                pieces = [
                    Piece(*box, ranks[extent.file], extent.file, extent) for box, extent in chunks.items()
                ]
                self._add(name, dtype, shape, pieces, world_size)

    def _metadata(self) -> Metadata:
        return self._read_metadata(METADATA)

    def _read_metadata(self, file: str) -> Metadata:
        with self._opened(file) as reader:
            data = reader.read_all(_MOST_METADATA_BYTES)
            if data is None:
                raise ValueError(f"it is larger than the limit of {_MOST_METADATA_BYTES:,} bytes")
            self.identity = xxh3_64_hexdigest(self.identity.encode() + data)
            return parse_metadata(data)

    @cached_property
    def tree(self) -> dict[Any, Any]:
        values = self._read_values()
        with self._parsing(METADATA):
            tree = nest(
                {name: values[name] if name in values else Stored(name) for name in self._names}, self._paths
            )
        return self._megatron_values() | tree

    def _announce(self, reader: CrcReader, pieces: Sequence[Piece]) -> None:
        reader.expect([span for piece in pieces for span in end_ranges(*piece.where[1:])])

    def _find(self, reader: CrcReader, name: str, piece: Piece) -> Located:
        extent, dtype = piece.where, self.tensors[name].dtype
        # A zip is longer than the tensor in it; in safetensors, the length is that of the tensor alone.
        if (
            extent.length == math.prod(piece.sizes) * ITEMSIZES[dtype]
            and reader.read(extent.start, 4) != MAGIC
        ):
            return self._find_in_safetensors(reader, name, piece)
        archive = Archive(reader, extent.start, extent.length)
        view = archive.only_tensor()
        if view is None:
            raise UnsupportedError(
                "its chunk is not a dense tensor, and parakit never runs code from a checkpoint"
            )
        _check_chunk(view.dtype, view.shape, dtype, piece)
        span = archive.span_of(view)
        strides = (stride for size, stride in zip(view.shape, view.strides, strict=True) if size != 1)
        view = view._replace(
            shape=piece.sizes, strides=tuple(next(strides) if size != 1 else 0 for size in piece.sizes)
        )
        return locate_view(reader, name, view, span, archive.big_endian)

    def _find_in_safetensors(self, reader: CrcReader, name: str, piece: Piece) -> Located:
        file, start, _ = piece.where
        if (file, start) not in self._headers:
            length = int.from_bytes(reader.read(start, 8), "little")
            if length > MAX_HEADER_BYTES:
                raise ValueError("its chunk is neither a zip nor safetensors")
            header = parse_header(
                reader.read(start, 8 + length), reader.size() - start, self.storage.path_of(file)
            )
            self._headers[file, start] = header, saved_offsets(header)
        header, offsets = self._headers[file, start]
        if offsets.get(name) != piece.offsets:
            raise ValueError(
                f"the file lacks its chunk at {piece.offsets}. With safetensors, DCP loses all but one of "
                "the chunks that a rank has of a tensor"
            )
        entry = header.entries[name]
        _check_chunk(entry.dtype, entry.shape, self.tensors[name].dtype, piece)
        return Located(Place(reader, start + header.size + entry.data_offsets[0]))

    def _check_values(self) -> None:
        self._read_values()
        self._megatron_values()

    def _read_values(self) -> dict[str, Any]:
        by_file, values = defaultdict(list), {}
        for name, extent in sorted(self._values.items(), key=lambda item: item[1]):
            by_file[extent.file].append((name, extent))
        for file, items in by_file.items():
            with self._opened(file, items[0][0]) as reader:
                reader.expect([span for _, extent in items for span in end_ranges(*extent[1:])])
                for name, extent in items:
                    with self._parsing(file, name):
                        values[name] = read_value(reader, name, Archive(reader, extent.start, extent.length))
        return values

    def _megatron_values(self) -> dict[Any, Any]:
        if not self._is_megatron:
            return {}
        with self._opened(MEGATRON_VALUES) as reader:
            return dict(read_value(reader, "common state", Archive(reader, 0, reader.size())))


def rank_of(file: str) -> int:
    """The rank that wrote a file, as far as its name tells."""
    match = _RANK.match(file)
    return int(match[1]) if match else 0


def _check_chunk(dtype: str, shape: tuple[int, ...], listed_dtype: str, piece: Piece) -> None:
    # Megatron-LM stacks layers along leading dims, which its chunks may leave out.
    if dtype != listed_dtype or [n for n in shape if n != 1] != [n for n in piece.sizes if n != 1]:
        raise ValueError(
            f"its chunk at {piece.offsets} is {dtype} of shape {shape}, but the metadata says {listed_dtype} "
            f"of shape {piece.sizes}. The files may be from different saves"
        )


def read_value(reader: CrcReader, name: str, archive: Archive) -> Any:
    """A plain value. DCP pickles some tensors inside those, such as the ones in a tuple."""

    def tensor(value: Inert, path: Path) -> Any:
        view = view_of(value)
        if view is None:
            return NotImplemented
        from parakit.checkpoint.io.memory import as_tensor

        span = archive.span_of(view)
        if math.prod(view.shape) > max(span.size, 1 << 24):
            raise ValueError(f"it expands {span.size:,} bytes to a tensor of shape {view.shape}")
        raw = raw_array(view.shape, ITEMSIZES[view.dtype])
        reader.check(span, name)
        if raw.size:
            Strided(reader, span.start, view, archive.big_endian).copy(
                Box.whole(view.shape), raw, (0,) * raw.ndim
            )
        return as_tensor(raw, view.dtype)

    return Builder(len(archive.pickle), tensor, inert=True).build(archive.root())
