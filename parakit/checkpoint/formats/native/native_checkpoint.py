"""An opened checkpoint in parakit's own format."""

from __future__ import annotations

import base64
import binascii
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from parakit.checkpoint.formats.native.data_file import SUMS_KEY, stored_form, sums_length
from parakit.checkpoint.formats.native.folder import MANIFEST, is_ours, read_manifest
from parakit.checkpoint.formats.native.manifest import FORMAT, DataFile, decode_manifest
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.formats.safetensors.header import TAGS, HeaderEntry, parse_header, read_header_bytes
from parakit.checkpoint.io.fetching import Place
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.stores.storage import (
    DamageError,
    DeletedError,
    Entry,
    ReplacedError,
    Storage,
    reading,
)
from parakit.checkpoint.tree.limits import MAX_CHUNKS, MAX_HEADER_BYTES
from parakit.checkpoint.tree.nodes import followers
from parakit.errors import CheckpointError
from parakit.geometry.spec import shards_of
from parakit.planning.chunks import Chunks, chunks_of

# Parsed headers are kept until they describe this many chunks, which bounds a load from very many files.
_MOST_PLACES = 100_000
_WORTH_A_LISTING = 8

_Places = dict[str, tuple[Place, HeaderEntry]]


class _Expected(NamedTuple):
    """What the manifest says of a chunk."""

    file: DataFile
    tag: str
    shape: tuple[int, ...]


class NativeCheckpoint(Backend):
    format = FORMAT
    checksummed = True

    def __init__(self, storage: Storage, data: bytes | None = None) -> None:
        """`data` is the manifest, if another rank has read it."""
        self.storage = storage
        try:
            manifest = read_manifest(storage)[0] if data is None else decode_manifest(data, MANIFEST)
        except DamageError:
            self._check_not_deleted()
            raise
        self._manifest = manifest
        self.tensors, self.ties, self.tree = manifest.specs, manifest.specs.ties, manifest.tree
        self.identity = manifest.save_id
        self._files = {(file.rank, file.slot): file for file in manifest.files}
        self._chunks: dict[int, Chunks] = {}
        self._located: dict[tuple[int, int], _Expected] = {}
        self._headers: dict[str, _Places] = {}
        self._place_count = 0
        self._fetched: dict[str, bytes] = {}

    @cached_property
    def follows(self) -> Mapping[str, str]:  # type: ignore[override]
        return dict(followers(self.tree))

    @property
    def world_size(self) -> int:
        """The ranks that saved it, with tensors or without."""
        return self._manifest.world_size

    def chunks(self, name: str) -> Chunks:
        # Just the entries that are equal in their division too share a spec, and hashing its value is slow.
        spec = self.tensors[name]
        chunks = self._chunks.get(id(spec))
        if chunks is None:
            division = self._manifest.divisions[self.ties.get(name, name)]
            try:
                if division.cuts and len(shards_of(spec).boxes) * len(division.replicas) > MAX_CHUNKS:
                    raise CheckpointError(f"it has more chunks than the limit of {MAX_CHUNKS:,}.")
                chunks = self._chunks[id(spec)] = chunks_of(spec.layout, spec.shape, division)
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

    def prepare(self, chunks: Iterable[tuple[str, int]]) -> None:
        if self.storage.concurrency > 1:
            self._fetch_headers(self.unopened(chunks))

    def unopened(self, chunks: Iterable[tuple[str, int]]) -> dict[str, str]:
        """The files of these chunks whose headers are yet to be read, each with a tensor that it holds."""
        files = {self.file_of(name, chunk): name for name, chunk in chunks}
        return {
            file: name
            for file, name in files.items()
            if file not in self._headers and file not in self._fetched
        }

    def header_size(self, file: str) -> int:
        """What the file's size leaves for its header, so that one request can get it."""
        found = self._files_by_name[file]
        return min(max(found.size - self._data_sizes[found.rank, found.slot], 8), MAX_HEADER_BYTES + 8)

    def read_header(self, file: str, listed: Entry | None = None) -> bytes:
        """A file's header, once its size is found right. A listing's entry for it saves a request."""
        path, expected = self.storage.path_of(file), self._files_by_name[file].size
        with reading(path), self.storage.open(file) as reader:
            size = expected if listed and listed.size == expected else reader.size()
            if size != expected:
                fault = "is truncated, or" if size < expected else "has grown, or"
                raise DamageError(f"{path} {fault} was swapped: it has {size:,} bytes, not {expected:,}.")
            if not self.storage.is_local:
                data = reader.read(0, min(self.header_size(file), size))
                if int.from_bytes(data[:8], "little") + 8 == len(data):
                    return data
            return read_header_bytes(reader, size, path)

    def accept_header(self, file: str, data: bytes) -> None:
        """Takes a header that was read ahead, here or on another rank. It is checked when it is used."""
        self._fetched[file] = data

    def check_current(self) -> None:
        try:
            identity = read_manifest(self.storage)[0].save_id
        except CheckpointError:
            self._check_not_deleted()
        else:
            if identity != self.identity:
                raise ReplacedError.of(self.path) from None

    def faults_among(self, by_file: dict[str, list[tuple[str, int]]], progress: Progress) -> Iterable[str]:
        for files in _batches(by_file):
            if self.storage.concurrency > 1:
                self._fetch_headers([file for file in files if file not in self._headers])
            sound = []
            for file in files:
                try:
                    self._places(self._files_by_name[file], by_file[file][0][0] if by_file[file] else None)
                    sound += by_file[file]
                except CheckpointError as error:
                    yield str(error)
            yield from self._faults_of(sound, progress)

    def stray_files(self) -> list[str]:
        data_files = (
            name for name in self.storage.entries() if is_ours(name) or name.endswith(".safetensors")
        )
        return sorted(name for name in data_files if name not in self._files_by_name)

    @cached_property
    def _files_by_name(self) -> dict[str, DataFile]:
        return {file.name: file for file in self._manifest.files}

    @cached_property
    def _data_sizes(self) -> Counter[tuple[int, int]]:
        """The bytes of the chunks in the file of each rank and slot."""
        sizes = Counter[tuple[int, int]]()
        kinds = Counter((self.chunks(name), self.tensors[name].itemsize) for name in self._manifest.divisions)
        for (chunks, itemsize), count in kinds.items():
            files = zip(chunks.ranks.tolist(), chunks.slots.tolist(), strict=True)
            for file, numel in zip(files, chunks.boxes.numels.tolist(), strict=True):
                sizes[file] += numel * itemsize * count
        return sizes

    def _check_not_deleted(self) -> None:
        with suppress(OSError):
            if MANIFEST not in self.storage.entries():
                raise DeletedError.of(self.path) from None

    def _fetch_headers(self, names: Iterable[str]) -> None:
        """All at once. One that fails is read again when it is needed, and then its error is raised."""
        files, listing = list(names), {}
        if len(files) > _WORTH_A_LISTING:
            with reading(self.path):
                listing = self.storage.entries()

        def fetch_one(file: str) -> None:
            with suppress(DamageError):
                self.accept_header(file, self.read_header(file, listing.get(file)))

        if files:
            self.header_size(files[0])  # Worked out once, not by every thread.
        self.storage.for_each(fetch_one, files)

    def _expected(self, name: str, chunk: int) -> _Expected:
        key = id(self.tensors[name]), chunk
        found = self._located.get(key)
        if found is None:
            chunks, dtype = self.chunks(name), self.tensors[name].dtype
            file = self._files.get((int(chunks.ranks[chunk]), int(chunks.slots[chunk])))
            if file is None:
                raise DamageError(f"{self.storage.path_of(MANIFEST)} lists no file for part of {name!r}.")
            stored_dtype, shape = stored_form(dtype, tuple(chunks.boxes.sizes[chunk].tolist()))
            found = self._located[key] = _Expected(file, TAGS[stored_dtype], shape)
        return found

    def _places(self, file: DataFile, wanted: str | None) -> _Places:
        places = self._headers.get(file.name)
        if places is None:
            if self._place_count > _MOST_PLACES:
                self._headers, self._located, self._place_count = {}, {}, 0
            try:
                places = self._headers[file.name] = self._parse_header(file)
            except DamageError as error:
                held = f" It holds {wanted!r}." if wanted is not None else ""
                raise DamageError(f"{error}{held}") from None
            self._place_count += len(places)
        return places

    def _parse_header(self, file: DataFile) -> _Places:
        path, size, reader = self.storage.path_of(file.name), file.size, self.storage.open(file.name)
        data = self._fetched.pop(file.name, None) or self.read_header(file.name)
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


def _batches(by_file: Mapping[str, Sequence[object]]) -> Iterator[list[str]]:
    """Files whose parsed headers can be kept together."""
    batch, count = list[str](), 0
    for file, chunks in by_file.items():
        if batch and count + len(chunks) > _MOST_PLACES // 2:
            yield batch
            batch, count = [], 0
        batch.append(file)
        count += len(chunks)
    yield batch
