"""A CheckpointIO with which Lightning keeps its checkpoints in parakit's format."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from typing import Any

from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.formats.paths import split
from parakit.checkpoint.loading import load
from parakit.checkpoint.saving import save
from parakit.checkpoint.stores.storage import PathLike, storage_for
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
        save(path, checkpoint, overwrite=True, fsync=self.fsync, group="self", allow_pickle=self.allow_pickle)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The tensors come on the CPU, from where Lightning copies them."""
        return load(path, group="self", allow_pickle=self.allow_pickle and not weights_only)

    def remove_checkpoint(self, path: PathLike) -> None:
        storage = storage_for(path)
        with folder.writing(storage):
            try:
                names = storage.entries()
            except NotADirectoryError:  # A file from before this plugin, which Lightning now retires.
                parent, name = split(storage)
                parent.remove(name)
                return
            # The manifest goes first, so that no reader finds a checkpoint with files missing.
            storage.remove(folder.MANIFEST)
            folder.remove_ours(storage, names)
            storage.remove_folder()

    def teardown(self) -> None:
        pass
