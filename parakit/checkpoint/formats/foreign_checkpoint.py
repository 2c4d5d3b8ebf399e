"""What the readers of other formats have in common."""

from __future__ import annotations

import dataclasses
import math
import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from parakit.checkpoint.formats.crc import CrcReader, Span
from parakit.checkpoint.formats.layouts import arrange
from parakit.checkpoint.formats.paths import require_inside
from parakit.checkpoint.formats.reader import FILES_AT_ONCE, Backend, Verification
from parakit.checkpoint.io.fetching import Place
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.stores.storage import DamageError, Storage, UnsupportedError, reading
from parakit.checkpoint.stores.threads import map_in_threads
from parakit.errors import CheckpointError
from parakit.geometry.dtypes import ITEMSIZES
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.chunks import Chunks

# A damaged pickle can hold any value in any place, and each of these is how Python says so.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError)


class Piece(NamedTuple):
    """One chunk of a tensor. `where` tells its format where in `file` to look."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int
    file: str
    where: Any


class Located(NamedTuple):
    place: Place
    span: Span | None = None
    """The zip record that holds the chunk."""


class ForeignCheckpoint(Backend):
    """A checkpoint that other software wrote: a folder, or the one `file` in it."""

    tensors: ModelSpecs
    ties: dict[str, str]

    def __init__(self, storage: Storage, file: str | None = None) -> None:
        self.storage, self._file = storage, file
        self.tensors = ModelSpecs()
        self.ties = self.tensors.ties
        self._pieces: dict[str, list[Piece]] = {}
        self._chunks: dict[str, Chunks] = {}
        self._arranged: dict[Any, tuple[Chunks, TensorSpec]] = {}
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, CrcReader] = {}
        self._located: dict[tuple[str, int], Located] = {}

    @abstractmethod
    def _find(self, reader: CrcReader, name: str, piece: Piece) -> Located:
        """Where the bytes of a piece are. Raises ValueError if they are not what the metadata says."""

    def _announce(self, reader: CrcReader, pieces: Sequence[Piece]) -> None:
        """Tells a reader what `_find` will read for these pieces."""

    @property
    def path(self) -> str:
        return self.storage.path_of(self._file) if self._file else self.storage.location

    def chunks(self, name: str) -> Chunks:
        return self._chunks[self.ties.get(name, name)]

    def file_of(self, name: str, chunk: int) -> str:
        return self._pieces[self.ties.get(name, name)][chunk].file

    def locate(self, name: str, chunk: int) -> Place:
        if (name, chunk) not in self._located:
            self.prepare([(name, chunk)])
        return self._located[name, chunk].place

    def prepare(self, chunks: Iterable[tuple[str, int]]) -> None:
        wanted: dict[str, dict[tuple[str, int], Piece]] = defaultdict(dict)
        for name, chunk in chunks:
            piece = self._pieces[name][chunk]
            wanted[piece.file][name, chunk] = piece

        def find_in(file: str) -> None:
            pieces = wanted[file]
            with self._opened(file, next(iter(pieces))[0]) as reader:
                new = {key: piece for key, piece in pieces.items() if key not in self._located}
                self._announce(reader, list(new.values()))
                for key, piece in new.items():
                    try:
                        self._located[key] = self._find(reader, key[0], piece)
                    except Exception:
                        with self._parsing(file, key[0]):
                            raise

        map_in_threads(find_in, list(wanted), min(self.storage.concurrency, FILES_AT_ONCE))

    def verify(self, *, progress: bool | None = None) -> Verification:
        for reader in self._readers.values():
            reader.checked.clear()
        self._check_values()
        result = super().verify(progress=progress)
        summed = [
            span is not None and (span.crc != 0 or span.size == 0) for _, span in self._located.values()
        ]
        return dataclasses.replace(result, checksummed=bool(summed) and all(summed))

    def faults_in(self, file: str, chunks: list[tuple[str, int]], progress: Progress) -> Iterable[str]:
        with suppress(CheckpointError):  # Each chunk at fault is named below.
            self.prepare(chunks)
        for name, chunk in chunks:
            try:
                self._check(name, chunk)
            except CheckpointError as error:
                yield str(error)
            progress.add(math.prod(self._pieces[name][chunk].sizes) * self.tensors[name].itemsize)

    def check_partly_read(self) -> None:
        """Checks the CRCs of the records that were read out of order or in part."""
        for (name, chunk), (_, span) in list(self._located.items()):
            if span and span.crc:
                self._check(name, chunk)

    def _check_values(self) -> None:
        """Reads the stored plain values, if opening has not."""

    def _check(self, name: str, chunk: int) -> None:
        """Reads all of the record that holds a chunk, unless that has been done."""
        place, piece = self.locate(name, chunk), self._pieces[name][chunk]
        size = math.prod(piece.sizes) * self.tensors[name].itemsize
        span = self._located[name, chunk].span or Span(place.offset, size, 0)
        if span not in self._readers[piece.file].checked:
            with self._opened(piece.file, name) as reader:
                reader.check(span, name)

    def _add(
        self, name: str, dtype: str, shape: tuple[int, ...], pieces: list[Piece], world_size: int
    ) -> None:
        """Lists a tensor. Raises ValueError unless the pieces cover it exactly."""
        if name in self.tensors:
            raise ValueError(f"{name!r} is stored twice")
        if dtype not in ITEMSIZES:
            raise UnsupportedError(f"{name!r} has the dtype {dtype}, which parakit cannot read")
        pieces = sorted((piece for piece in pieces if 0 not in piece.sizes), key=lambda piece: piece.offsets)
        placed = tuple(piece[:3] for piece in pieces)
        # Tensors that are cut alike share one Chunks, and so share the work of planning a load.
        key = (shape, dtype, placed)
        if key not in self._arranged:
            try:
                chunks, layout = arrange(shape, placed, world_size)
            except ValueError as error:
                raise ValueError(f"the chunks of {name!r} do not add up: {error}") from None
            self._arranged[key] = chunks, TensorSpec(shape, dtype, layout)
        self._pieces[name] = pieces
        self._chunks[name], self.tensors[name] = self._arranged[key]

    def _tie(self, alias: str, name: str) -> None:
        self.tensors[alias], self.ties[alias] = self.tensors[name], name

    @contextmanager
    def _opened(self, file: str, name: str | None = None) -> Iterator[CrcReader]:
        """The one reader of a file, which must be as it was when it was first used."""
        require_inside(self.storage, file)
        path = self.storage.path_of(file)
        if file not in self._readers:
            self._readers[file] = CrcReader(self.storage.open(file), path)
        with self._parsing(file, name), self._readers[file] as reader:
            if self.storage.is_local:
                status = os.stat(path)
                stamp = (status.st_size, status.st_mtime_ns)
                if self._stamps.setdefault(file, stamp) != stamp:
                    raise CheckpointError(
                        f"{path} has changed since it was opened. Open the checkpoint again."
                    )
            yield reader

    @contextmanager
    def _parsing(self, file: str, name: str | None = None) -> Iterator[None]:
        path = self.storage.path_of(file)
        with reading(path, "" if name is None else repr(name)):
            try:
                yield
            except _MALFORMED as error:
                what = path if name is None else f"{name!r} in {path}"
                reason = error if isinstance(error, ValueError) else f"it is damaged ({error!r})"
                kind = CheckpointError if isinstance(error, UnsupportedError) else DamageError
                raise kind(f"Cannot read {what}: {str(reason).rstrip('.')}.") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}, "_located": {}, "_stamps": {}}
