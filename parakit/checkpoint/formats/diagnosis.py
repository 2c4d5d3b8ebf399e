"""Says what lies at a path that is not a checkpoint, and what to do about it."""

from __future__ import annotations

import difflib
import re
from contextlib import suppress
from typing import NoReturn

from parakit.checkpoint.formats.native.folder import MANIFEST, is_ours
from parakit.checkpoint.formats.paths import split
from parakit.checkpoint.stores.storage import Entry, Storage
from parakit.errors import CheckpointError
from parakit.geometry.text import format_count

PEEK_BYTES = 200

_FORMATS = (
    "parakit reads its own format, torch's DCP, safetensors, Hugging Face folders and torch.save files."
)
_OTHER_FILES = {
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a numpy array",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"<": "a web page, perhaps from a download that failed",
    b"\x80": "a plain pickle",
    b"{": "JSON text",
}
_COMMITS = (MANIFEST, ".metadata", ".safetensors", ".index.json", ".pt", ".pth", ".bin", ".ckpt")
_MOST_FOLDERS_TRIED = 20


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def unknown_file(path: str, head: bytes) -> CheckpointError:
    """The error for a file that starts with these bytes."""
    if is_lfs_pointer(head):
        return CheckpointError(
            f"{path} is a Git LFS pointer, not the file that it points to. Run `git lfs install` and "
            "`git lfs pull` in that repository."
        )
    if not head:
        return CheckpointError(f"{path} is empty. The save or download that made it did not finish.")
    known = next((kind for magic, kind in _OTHER_FILES.items() if head.startswith(magic)), None)
    found = f"it is {known}" if known else f"it starts with {head[:16]!r}"
    return CheckpointError(f"{path} has an unknown format: {found}. {_FORMATS}")


def describe_folder(storage: Storage, entries: dict[str, Entry]) -> NoReturn:
    """Raises the error for a folder, or a path to nothing, in which no checkpoint was recognised."""
    if not entries:
        raise CheckpointError(f"There is no checkpoint at {storage.location}: {_absence(storage)}")
    raise CheckpointError(
        f"{storage.location} holds no checkpoint of a known format, only {_some(sorted(entries))}. {_FORMATS}"
    )


def refuse_folder_of_checkpoints(storage: Storage, entries: dict[str, Entry]) -> None:
    """Raises for a folder of steps, or the hub's cache of a model, and points to the newest checkpoint."""
    where = storage.location
    if "snapshots" in entries and entries["snapshots"].is_folder:
        storage = storage.child("snapshots")
        entries = storage.entries()
    folders = sorted((name for name, entry in entries.items() if entry.is_folder), key=_natural, reverse=True)
    folders = [name for name in folders if not name.startswith(".")]
    newest = next((name for name in folders[:_MOST_FOLDERS_TRIED] if _looks_whole(storage.child(name))), None)
    if newest:
        ours = any(re.fullmatch(r"step-\d+", name) for name in folders)
        manager = ", or resume from the latest with pk.CheckpointManager(path).load(state)" if ours else ""
        raise CheckpointError(
            f"{where} is not a checkpoint, but has {format_count(len(folders), 'folder')} inside "
            f"({_some(folders[::-1])}). Open one of those, such as {storage.path_of(newest)}{manager}."
        )


def _absence(storage: Storage) -> str:
    folder, name = split(storage)
    beside: dict[str, Entry] = {}
    if folder.is_local:
        with suppress(OSError):
            beside = folder.entries()
    if name in beside:
        return "the folder is empty." if beside[name].is_folder else "it is a link to nothing."
    near = difflib.get_close_matches(name, beside, n=1)
    return "nothing is there." + (f" Did you mean {folder.path_of(near[0])}?" if near else "")


def _looks_whole(storage: Storage) -> bool:
    try:
        names = storage.entries()
    except OSError:
        return False
    return any(name.endswith(_COMMITS) for name in names) and (
        MANIFEST in names or not any(map(is_ours, names))
    )


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 5 else [*names[:2], "...", *names[-2:]])
