"""A CheckpointIO with which Lightning keeps its checkpoints in parakit's format."""

from __future__ import annotations

import importlib
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.formats.paths import split
from parakit.checkpoint.loading import load
from parakit.checkpoint.saving import save
from parakit.checkpoint.stores.storage import PathLike, Storage, storage_for
from parakit.errors import CheckpointError

# `lightning` and `pytorch_lightning` each have a CheckpointIO class of their own.
_PACKAGES = ("lightning.fabric", "lightning_fabric")


def lightning_checkpoint_io(*, fsync: bool = True, allow_pickle: bool = False) -> Any:
    """A plugin with which Lightning's Trainer or Fabric saves parakit checkpoints, and resumes from any.

    Each `.ckpt` is then a folder. `allow_pickle` lets through hyperparameters that are not plain values.

    >>> import lightning
    >>> fabric = lightning.Fabric(accelerator="cpu", plugins=[pk.lightning_checkpoint_io()])
    >>> fabric.save("last.ckpt", {"step": 7})
    >>> pk.load("last.ckpt")
    {'step': 7}
    """
    for package in [name for name in _PACKAGES if name in sys.modules] or _PACKAGES[:1]:
        importlib.import_module(f"{package}.plugins").CheckpointIO.register(_CheckpointIO)
    return _CheckpointIO(fsync, allow_pickle)


@dataclass(frozen=True)
class _CheckpointIO:
    """Lightning calls these on one rank, or on each for itself, so none of them is collective."""

    fsync: bool
    allow_pickle: bool

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise CheckpointError("parakit takes no storage_options. Set them in fsspec's configuration.")
        with _set_aside(path, self.fsync):
            save(
                path,
                checkpoint,
                overwrite=True,
                fsync=self.fsync,
                group="self",
                allow_pickle=self.allow_pickle,
            )

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The tensors come on the CPU, from where Lightning copies them."""
        return load(path, group="self", allow_pickle=self.allow_pickle and not weights_only)

    def remove_checkpoint(self, path: PathLike) -> None:
        storage = storage_for(path)
        with folder.writing(storage):
            if found := _file_or_link(path):
                parent, name = found
                parent.remove(name)
                return
            names = storage.names()
            # The manifest goes first, so that no reader finds a checkpoint with files missing.
            storage.remove(folder.MANIFEST)
            folder.remove_ours(storage, names)
            storage.remove_folder()

    def teardown(self) -> None:
        pass


def _file_or_link(path: PathLike) -> tuple[Storage, str] | None:
    """The folder and name of a file from before this plugin, or of a link as `save_last="link"` makes."""
    storage = storage_for(path)
    if storage.is_local:
        # Not the storage's location, which has followed the link if the path has a "..".
        text = os.path.expanduser(os.fsdecode(path).removeprefix("file://")).rstrip("/")
        if os.path.islink(text):
            return storage_for(os.path.dirname(text) or "."), os.path.basename(text)
    try:
        storage.names()
    except NotADirectoryError:
        return split(storage)
    return None


@contextmanager
def _set_aside(path: PathLike, fsync: bool) -> Iterator[None]:
    """Moves a file or link out of a save's way. It is deleted after the save, or put back if that fails."""
    with folder.writing(storage_for(path)):
        found = _file_or_link(path)
    if found is None:
        yield
        return
    parent, name = found
    aside = f"{name}.{secrets.token_hex(4)}.old"
    with folder.writing(parent):
        parent.rename(name, aside, fsync=False)
    try:
        yield
    except BaseException as error:
        try:
            parent.child(name).remove_folder()
            if name in parent.names():  # The save may have been committed.
                raise FileExistsError
            parent.rename(aside, name, fsync=fsync)
        except OSError:
            error.add_note(f"The earlier {name} is kept as {parent.path_of(aside)}.")
        raise
    with folder.writing(parent):
        parent.remove(aside)
