"""The life of a checkpoint's folder: which files are ours, when it may be written, and the commit."""

from __future__ import annotations

import logging
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from parakit.checkpoint.formats.native.manifest import FORMAT, Manifest, decode_manifest, encode_manifest
from parakit.checkpoint.stores.storage import DamageError, Storage, reading
from parakit.checkpoint.tree.limits import MAX_MANIFEST_BYTES
from parakit.errors import CheckpointError
from parakit.geometry.text import format_count

MANIFEST = "parakit.json"

_LOCK = f"{MANIFEST}.0.tmp"
_MOST_REREADS = 5
_OURS = re.compile(r"rank\d{5,}-[0-9a-f]{16}(-\d+)?\.safetensors|parakit\.json\.[0-9a-f]+\.tmp")
# What file systems, file browsers and Jupyter leave in any folder.
_LITTER = re.compile(r"\.DS_Store|\.ipynb_checkpoints|lost\+found|\.nfs\w+|\.gitkeep")


class Begun(NamedTuple):
    """A save that may write its files. `is_new` says that it has made its folder."""

    save_id: str
    is_new: bool
    seeks_back: bool


def data_file_name(save_id: str, rank: int, slot: int) -> str:
    return f"rank{rank:05d}-{save_id}{f'-{slot}' if slot else ''}.safetensors"


def is_ours(name: str) -> bool:
    """Whether a save, finished or not, made the file of this name. Nothing else is ever deleted."""
    return _OURS.fullmatch(name) is not None


def is_data_file(name: str) -> bool:
    return is_ours(name) and name.endswith(".safetensors")


def has_leftovers(names: Iterable[str]) -> bool:
    """Whether, by their names, some of these files are not of the one committed save."""
    save_ids = {name.partition("-")[2][:16] for name in names if is_ours(name)}
    return len(save_ids) > 1 or "" in save_ids


def read_manifest(storage: Storage) -> tuple[Manifest, bytes]:
    """The committed manifest, and its bytes."""
    data, rereads = _read_whole(storage, MANIFEST), 0
    while True:
        try:
            return decode_manifest(data, storage.path_of(MANIFEST)), data
        except DamageError:
            if found := _interrupted_commit(storage, data):
                return found
            # A writer that cannot rename may have finished its copy, and deleted the temporary file.
            if rereads == _MOST_REREADS or (again := _read_whole(storage, MANIFEST)) == data:
                raise
            data, rereads = again, rereads + 1


def _read_whole(storage: Storage, name: str) -> bytes:
    path = storage.path_of(name)
    with reading(path), storage.open(name) as reader:
        data = reader.read_all(MAX_MANIFEST_BYTES)
    if data is None:
        raise DamageError(f"{path} is larger than the limit of {MAX_MANIFEST_BYTES:,} bytes for a manifest.")
    return data


def _interrupted_commit(storage: Storage, start: bytes) -> tuple[Manifest, bytes] | None:
    """Without a rename, a kill can leave the start of a manifest. Its temporary file then has all of it."""
    with reading(storage.location):
        present = storage.entries()
    for name in present:
        if is_ours(name) and not is_data_file(name):
            with suppress(CheckpointError):
                data = _read_whole(storage, name)
                manifest = decode_manifest(data, name)
                if data.startswith(start) and all(file.name in present for file in manifest.files):
                    return manifest, data
    return None


@contextmanager
def writing(storage: Storage) -> Iterator[None]:
    """Turns a storage's failures into CheckpointErrors."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write to {storage.location}: {error.strerror or error}.") from error


def begin(storage: Storage, *, overwrite: bool, fsync: bool) -> Begun:
    """Makes the folder ready for the files of a new save. One rank calls it."""
    save_id = secrets.token_hex(8)  # Not from `random`: a seeded script would repeat it.
    with writing(storage):
        _check_writable(storage, overwrite)
        begun = Begun(save_id, storage.make_folder(fsync=fsync), False)
        try:
            return begun._replace(seeks_back=storage.can_seek_back(f"{MANIFEST}.{save_id}.tmp"))
        except BaseException:
            discard(storage, begun)
            raise


def _check_writable(storage: Storage, overwrite: bool) -> None:
    """Raises unless the folder is new, holds only an unfinished save, or is a checkpoint to overwrite."""
    try:
        names = [name for name in storage.entries() if not _LITTER.fullmatch(name)]
    except NotADirectoryError:
        raise CheckpointError(
            f"Cannot save to {storage.location}: a checkpoint is a folder, and a file is in the way. "
            "Choose another path."
        ) from None
    if MANIFEST in names and (any(map(is_ours, names)) or _looks_like_a_manifest(storage)):
        if not overwrite:
            raise CheckpointError(
                f"{storage.location} already holds a checkpoint. Pass overwrite=True to replace it, "
                "or choose another path."
            )
    elif others := sorted(name for name in names if not is_ours(name)):
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if len(others) > 3 else "")
        raise CheckpointError(
            f"{storage.location} is not a parakit checkpoint, and holds other files: {listed}. Such a folder "
            "is left alone, even with overwrite=True. Save to a new folder, or to one inside it."
        )


def _looks_like_a_manifest(storage: Storage) -> bool:
    with storage.open(MANIFEST) as reader:
        return f'"{FORMAT}"'.encode() in reader.read(0, min(reader.size(), 64))


def commit(
    storage: Storage,
    begun: Begun,
    manifest: Manifest,
    *,
    overwrite: bool,
    fsync: bool,
    on_entry: Callable[[], object] = lambda: None,
) -> None:
    """Makes the files of a save the checkpoint, in one atomic step, and then deletes the stale ones.

    If it fails or is interrupted, it deletes the new files, unless the commit may have taken place. It calls
    `on_entry` once it has taken that duty over from the caller.
    """
    may_have_swapped, stale = False, list[str]()
    try:
        on_entry()
        data = encode_manifest(manifest)
        decode_manifest(data, "The new manifest")  # Never replace a checkpoint by one that won't open.
        with writing(storage), storage.locked(_LOCK):
            present = _check_complete(storage, manifest)
            stale = sorted(set(present) - {_LOCK, *(file.name for file in manifest.files)})
            try:
                if MANIFEST in present and not overwrite:
                    raise FileExistsError
                may_have_swapped = True
                storage.replace(MANIFEST, data, fsync=fsync, exclusive=not overwrite)
            except FileExistsError:
                may_have_swapped = False
                raise CheckpointError(
                    f"Another job saved to {storage.location} meanwhile; its files stay."
                ) from None
            if MANIFEST not in present and (count := sum(map(is_data_file, stale))):
                announce_deletion(storage, count)
            remove_ours(storage, stale)
    except BaseException as error:
        # The swap may have happened before the error, or may yet happen in an object store.
        if not may_have_swapped or (storage.is_local and not _may_be_committed(storage, begun.save_id)):
            discard(storage, begun)
        elif isinstance(error, KeyboardInterrupt):
            with suppress(OSError, CheckpointError):
                sweep(storage, stale, after=begun.save_id)
        raise


def announce_deletion(storage: Storage, count: int) -> None:
    logging.getLogger("parakit").warning(
        "Deleting %s in %s that had no %s, as a killed save or an incomplete copy leaves them.",
        format_count(count, "data file"),
        storage.location,
        MANIFEST,
    )


def _check_complete(storage: Storage, manifest: Manifest) -> Collection[str]:
    present = storage.entries()
    for file in manifest.files:
        size = present[file.name].size if file.name in present else None
        if size != file.size:
            # A network file system's listing can lag behind; using the file refreshes it.
            with suppress(FileNotFoundError, EOFError), storage.open(file.name) as reader:
                reader.read(file.size - 1, 1)
                size = reader.size()
        if size != file.size:
            raise CheckpointError(
                f"Rank {file.rank} wrote {storage.path_of(file.name)}, but rank 0 does not find it whole. "
                "All ranks need the same shared folder, and no other job may save to it at the same time."
            )
    return present


def _may_be_committed(storage: Storage, save_id: str) -> bool:
    try:
        return MANIFEST in storage.entries() and read_manifest(storage)[0].save_id == save_id
    except (CheckpointError, OSError):
        return True


def discard(storage: Storage, begun: Begun, names: Iterable[str] | None = None) -> None:
    """Deletes the files of a save that will never be committed: all, or those with these names."""
    with suppress(OSError):
        found = [name for name in storage.names() if begun.save_id in name] if names is None else names
        remove_ours(storage, found)
        if begun.is_new:
            storage.remove_folder()


def sweep(storage: Storage, names: Collection[str], *, after: str | None = None) -> None:
    """Deletes those of these files that are not the checkpoint's; with `after`, only if it is that save."""
    with storage.locked(_LOCK):
        # Not read_manifest: after an interrupted commit, a temporary file is all that there is.
        manifest = decode_manifest(_read_whole(storage, MANIFEST), MANIFEST)
        if after in (None, manifest.save_id):
            remove_ours(storage, set(names) - {_LOCK, *(file.name for file in manifest.files)})


def remove_ours(storage: Storage, paths: Iterable[str]) -> None:
    """Deletes those of these files that a save made. One that resists is a stray for the next save."""

    def remove(path: str) -> None:
        with suppress(OSError):
            storage.remove(path)

    storage.for_each(remove, [path for path in paths if is_ours(path.rpartition("/")[2])])
