"""An opened checkpoint in parakit's own format."""

from __future__ import annotations

import base64
import binascii
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from parakit.checkpoint.formats.native.data_file import SUMS_KEY, stored_form, sums_length
from parakit.checkpoint.formats.native.folder import MANIFEST, is_ours, read_manifest
from parakit.checkpoint.formats.native.manifest import FORMAT, DataFile
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.formats.safetensors.header import TAGS, HeaderEntry, parse_header, read_header_bytes
from parakit.checkpoint.io.fetching import Place
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.stores.storage import DamageError, Storage, reading
from parakit.checkpoint.tree.limits import MAX_CHUNKS
from parakit.checkpoint.tree.nodes import followers
from parakit.errors import CheckpointError
from parakit.geometry.spec import shards_of
from parakit.planning.chunks import Chunks, chunks_of

# Parsed headers are kept until they describe this many chunks, which bounds a load from very many files.
_MOST_PLACES = 100_000

_Places = dict[str, tuple[Place, HeaderEntry]]


class _Expected(NamedTuple):
    """What the manifest says of a chunk."""

    file: DataFile
    tag: str
    shape: tuple[int, ...]


class NativeCheckpoint(Backend):
    format = FORMAT
    checksummed = True

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._manifest = manifest = read_manifest(storage)
        self.tensors, self.ties, self.tree = manifest.specs, manifest.specs.ties, manifest.tree
        self.identity = manifest.save_id
        self._files = {(file.rank, file.slot): file for file in manifest.files}
        self._chunks: dict[tuple[int, int], Chunks] = {}
        self._located: dict[tuple[Chunks, int, str], _Expected] = {}
        self._headers: dict[str, _Places] = {}
        self._place_count = 0

    @cached_property
    def follows(self) -> Mapping[str, str]:  # type: ignore[override]
        return dict(followers(self.tree))

    def chunks(self, name: str) -> Chunks:
        spec, division = self.tensors[name], self._manifest.divisions[self.ties.get(name, name)]
        # The manifest shares these objects between equal entries, and hashing their values is slow.
        chunks = self._chunks.get((id(spec), id(division)))
        if chunks is None:
            try:
                if division.cuts and len(shards_of(spec).boxes) * len(division.replicas) > MAX_CHUNKS:
                    raise CheckpointError(f"it has more chunks than the limit of {MAX_CHUNKS:,}.")
                chunks = self._chunks[id(spec), id(division)] = chunks_of(spec.layout, spec.shape, division)
            except CheckpointError as error:
                path = self.storage.path_of(MANIFEST)
                raise DamageError(f"{path} is wrong about {name!r}: {error}") from None
        return chunks

    def file_of(self, name: str, chunk: int) -> str:
        return self._expected(name, chunk).file.name

    def locate(self, name: str, chunk: int) -> Place:
        file, tag, shape = self._expected(name, chunk)
        found = self._places(file, name).get(name)
        if found is None or found[1].tag != tag or found[1].shape != shape:
            raise DamageError(f"{self.storage.path_of(file.name)} does not hold {name!r} as {MANIFEST} says.")
        return found[0]

    def chunks_by_file(self) -> dict[str, list[tuple[str, int]]]:
        return {file.name: [] for file in self._manifest.files} | super().chunks_by_file()

    def faults_in(self, file: str, chunks: list[tuple[str, int]], progress: Progress) -> Iterable[str]:
        try:
            self._places(self._files_by_name[file], chunks[0][0] if chunks else None)
        except CheckpointError as error:
            return [str(error)]
        return super().faults_in(file, chunks, progress)

    def stray_files(self) -> list[str]:
        data_files = (
            name for name in self.storage.entries() if is_ours(name) or name.endswith(".safetensors")
        )
        return sorted(name for name in data_files if name not in self._files_by_name)

    @cached_property
    def _files_by_name(self) -> dict[str, DataFile]:
        return {file.name: file for file in self._manifest.files}

    def _expected(self, name: str, chunk: int) -> _Expected:
        chunks, dtype = self.chunks(name), self.tensors[name].dtype
        found = self._located.get((chunks, chunk, dtype))
        if found is None:
            file = self._files.get((int(chunks.ranks[chunk]), int(chunks.slots[chunk])))
            if file is None:
                raise DamageError(f"{self.storage.path_of(MANIFEST)} lists no file for part of {name!r}.")
            stored_dtype, shape = stored_form(dtype, tuple(chunks.boxes.sizes[chunk].tolist()))
            found = self._located[chunks, chunk, dtype] = _Expected(file, TAGS[stored_dtype], shape)
        return found

    def _places(self, file: DataFile, wanted: str | None) -> _Places:
        places = self._headers.get(file.name)
        if places is None:
            if self._place_count > _MOST_PLACES:
                self._headers, self._located, self._place_count = {}, {}, 0
            try:
                places = self._headers[file.name] = self._read_header(file)
            except DamageError as error:
                held = f" It holds {wanted!r}." if wanted is not None else ""
                raise DamageError(f"{error}{held}") from None
            self._place_count += len(places)
        return places

    def _read_header(self, file: DataFile) -> _Places:
        path = self.storage.path_of(file.name)
        with reading(path), self.storage.open(file.name) as reader:
            size = reader.size()
            if size != file.size:
                fault = "is truncated, or" if size < file.size else "has grown, or"
                raise DamageError(f"{path} {fault} was swapped: it has {size:,} bytes, not {file.size:,}.")
            data = read_header_bytes(reader, size, path)
        if xxh3_64_hexdigest(data) != file.xxh3:
            raise DamageError(f"{path} is damaged, or was swapped: its header fails its checksum.")
        header = parse_header(data, size, path)
        try:
            sums = base64.b64decode(header.metadata.get(SUMS_KEY, ""), validate=True)
        except (binascii.Error, ValueError):
            sums = b""
        places, end = {}, 0
        for name, entry in header.entries.items():
            first, last = entry.data_offsets
            start, end = end, end + sums_length(last - first)
            places[name] = Place(reader, header.size + first, sums[start:end]), entry
        if end != len(sums):
            raise DamageError(f"{path} is damaged: it does not have one checksum for each block.")
        return places
