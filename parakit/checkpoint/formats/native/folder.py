"""The life of a checkpoint's folder: which files are ours, when it may be written, and the commit."""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from parakit.checkpoint.formats.native.manifest import FORMAT, Manifest, decode_manifest, encode_manifest
from parakit.checkpoint.stores.storage import DamageError, Storage, reading
from parakit.checkpoint.tree.limits import MAX_MANIFEST_BYTES
from parakit.errors import CheckpointError

MANIFEST = "parakit.json"

_OURS = re.compile(r"rank\d{5,}-[0-9a-f]{16}(-\d+)?\.safetensors|parakit\.json\.[0-9a-f]+\.tmp")
# What file systems, file browsers and Jupyter leave in any folder.
_LITTER = re.compile(r"\.DS_Store|\.ipynb_checkpoints|lost\+found|\.nfs\w+|\.gitkeep")


def new_save_id() -> str:
    # Not from `random`: a seeded script would repeat it.
    return secrets.token_hex(8)


def data_file_name(save_id: str, rank: int, slot: int) -> str:
    return f"rank{rank:05d}-{save_id}{f'-{slot}' if slot else ''}.safetensors"


def is_ours(name: str) -> bool:
    """Whether a save, finished or not, made the file of this name. Nothing else is ever deleted."""
    return _OURS.fullmatch(name) is not None


def read_manifest(storage: Storage) -> Manifest:
    path = storage.path_of(MANIFEST)
    with reading(path), storage.open(MANIFEST) as reader:
        data = reader.read_all(MAX_MANIFEST_BYTES)
    if data is None:
        raise DamageError(f"{path} is larger than the limit of {MAX_MANIFEST_BYTES:,} bytes for a manifest.")
    return decode_manifest(data, path)


@contextmanager
def writing(storage: Storage) -> Iterator[None]:
    """Turns a storage's failures into CheckpointErrors."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write to {storage.location}: {error.strerror or error}.") from error


def check_writable(storage: Storage, overwrite: bool) -> None:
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


def commit(storage: Storage, manifest: Manifest, *, overwrite: bool, fsync: bool) -> None:
    """Makes the files of a save the checkpoint, in one atomic step, and then deletes the stale ones."""
    with storage.locked():
        try:
            data = encode_manifest(manifest)
            decode_manifest(data, "The new manifest")  # Never replace a checkpoint by one that won't open.
            present = _check_complete(storage, manifest)
            if MANIFEST in present and not overwrite:
                raise CheckpointError(f"Another job saved to {storage.location} meanwhile; its files stay.")
        except Exception:
            discard(storage, manifest.save_id)
            raise
        try:
            storage.replace(MANIFEST, data, fsync=fsync)
        except OSError:
            # The swap may have happened before the error, or may yet happen in an object store.
            if storage.is_local and not _may_be_committed(storage, manifest.save_id):
                discard(storage, manifest.save_id)
            raise
        remove_ours(storage, present, keep={file.name for file in manifest.files})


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
        return MANIFEST in storage.entries() and read_manifest(storage).save_id == save_id
    except (CheckpointError, OSError):
        return True


def discard(storage: Storage, save_id: str) -> None:
    """Deletes the files of a save that will never be committed."""
    with suppress(OSError):
        remove_ours(storage, [name for name in storage.entries() if save_id in name])


def remove_ours(storage: Storage, names: Iterable[str], *, keep: Collection[str] = ()) -> None:
    """Deletes those of these files that a save made. One that resists is a stray for the next save."""
    for name in names:
        if is_ours(name) and name not in keep:
            with suppress(OSError):
                storage.remove(name)
