"""Where an export goes. What was there stays whole until the new files are complete."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from xxhash import xxh32_hexdigest

from parakit.checkpoint.formats.paths import MEGATRON_VALUES
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.stores.storage import Storage, Writer
from parakit.errors import CheckpointError

_PARTS_OF_FOLDERS = re.compile(r".*\.(distcp|metadata|index\.json)|parakit\.json|config\.json")


class Destination:
    """A folder, of which the files that match `owned` are about to be replaced."""

    def __init__(self, storage: Storage, owned: re.Pattern[str], *, fsync: bool) -> None:
        self.storage, self._fsync = storage, fsync
        self._partial_prefix = f".{xxh32_hexdigest(os.fsencode(owned.pattern))}-"
        try:
            self.entries = storage.entries()
        except NotADirectoryError:
            raise CheckpointError(f"Cannot write into {storage.location}: a file is in the way.") from None
        self.old = sorted(filter(owned.fullmatch, self.entries))
        self._written: list[str] = []

    def check(self, source: Backend | None, *, overwrite: bool, is_folder: bool) -> None:
        """Raises unless writing here destroys nothing but what the caller has asked to overwrite."""
        used = set()
        if source is not None:
            files = (*source.chunks_by_file(), os.path.basename(source.path), MEGATRON_VALUES)
            used = {_identity(source.storage, file) for file in files}
        for name in self.old:
            path = self.storage.path_of(name)
            if _identity(self.storage, name) in used:
                raise CheckpointError(f"{path} is part of the source. Convert to another path.")
            if self.entries[name].is_folder:
                raise CheckpointError(f"{path} is a folder, and this format needs a file there.")
            if not is_folder and _PARTS_OF_FOLDERS.fullmatch(name):
                raise CheckpointError(f"{path} is part of a checkpoint folder. Choose another path.")
            if not overwrite:
                raise CheckpointError(
                    f"{path} exists. Pass overwrite=True to replace it, or choose another path."
                )
        others = [name for name in self.entries if _is_weights(name) and name not in self.old]
        if is_folder and others:
            raise CheckpointError(
                f"{self.storage.location} holds {min(others)}, of another checkpoint. parakit leaves that "
                "alone, even with overwrite=True. Choose another folder."
            )

    @contextmanager
    def file(self, name: str, size: int) -> Iterator[Writer]:
        """A file of at least `size` bytes that gets its name only once it is complete."""
        self.storage.make_folder(fsync=self._fsync)
        partial = (
            name if self.storage.is_object_store else f"{self._partial_prefix}{secrets.token_hex(6)}.partial"
        )
        try:
            with self.storage.create(partial, size=size, fsync=self._fsync) as writer:
                yield writer
            if partial != name:
                self.storage.rename(partial, name, fsync=self._fsync)
        except BaseException:
            if partial != name:
                self._remove([partial])
            raise
        self._written.append(name)

    def put(self, name: str, data: bytes) -> None:
        with self.file(name, len(data)) as writer:
            writer.write([data])

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """For the files before the one that commits: they are deleted again if this block fails."""
        try:
            yield
        except BaseException:
            self._remove([name for name in self._written if name not in self.entries])
            raise

    def remove_old(self) -> None:
        """Comes after the commit. It also clears what a killed export to the same place has left."""
        self._remove([name for name in self.entries if name.startswith(self._partial_prefix)])
        for name in self.old:
            if name not in self._written:
                self.storage.remove(name)

    def _remove(self, names: Collection[str]) -> None:
        for name in names:
            with suppress(OSError):
                self.storage.remove(name)


def _is_weights(name: str) -> bool:
    return (
        name.endswith(".safetensors")
        or name == MEGATRON_VALUES
        or (name != "config.json" and bool(_PARTS_OF_FOLDERS.fullmatch(name)))
    )


def same_path(storage: Storage, path: str) -> bool:
    """Whether a folder or file is the one at `path`, by whatever links."""
    if storage.is_local and os.path.exists(storage.location) and os.path.exists(path):
        return os.path.samefile(storage.location, path)
    return storage.location == path


def _identity(storage: Storage, name: str) -> str:
    return os.path.realpath(storage.path_of(name)) if storage.is_local else storage.path_of(name)
