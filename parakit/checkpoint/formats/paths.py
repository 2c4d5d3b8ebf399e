"""Paths that lead to a single file, and file names that a checkpoint itself supplies."""

from parakit.checkpoint.stores.storage import Storage, storage_for
from parakit.errors import CheckpointError

MEGATRON_VALUES = "common.pt"


def split(storage: Storage) -> tuple[Storage, str]:
    """The folder that a path lies in, and its name there."""
    folder, _, name = storage.location.rpartition("/")
    return storage_for(f"{folder}/"), name


def require_inside(storage: Storage, file: str) -> None:
    """Raises unless a file name from an index or from metadata stays inside the folder."""
    if "\0" in file or {"", ".."} & set(file.split("/")):
        raise CheckpointError(
            f"{storage.location} refers to the file {file!r}, which is outside that folder."
        )
