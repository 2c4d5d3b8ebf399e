"""Reads files of `torch.save`, without running their pickle and without reading their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from parakit.checkpoint.formats.torch_save.allow_list import Path
from parakit.checkpoint.formats.torch_save.archive import View
from parakit.checkpoint.formats.torch_save.files import Dense, TorchFiles
from parakit.checkpoint.formats.torch_save.shares import Share
from parakit.checkpoint.stores.storage import Storage
from parakit.checkpoint.tree.nodes import Foreign


class TorchSaveCheckpoint(TorchFiles):
    """One file, or the files that a Hugging Face index lists."""

    def __init__(self, storage: Storage, files: Sequence[str], as_folder: bool = False) -> None:
        super().__init__(storage, None if as_folder else files[0], (storage, files, as_folder))
        tree: dict[Any, Any] = {}
        for file in files:
            part = self._parse(file, partial(self._tensor, file))
            with self._parsing(file):
                if repeated := tree.keys() & part.keys():
                    raise ValueError(f"{min(map(repr, repeated))} is in another file of the index too")
            tree.update(part)
        self.tree = tree

    def _tensor(self, file: str, found: View | Share, path: Path) -> Any:
        view = found.whole if isinstance(found, Share) else found
        if view is None:
            return Foreign("torch._tensor._rebuild_sharded", None)
        return self._store_whole(".".join(map(str, path)) or "tensor", Dense(view, file), 1)
