"""Reads files of `torch.save`, without running their pickle and without reading their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from parakit.checkpoint.formats.crc import CrcReader
from parakit.checkpoint.formats.foreign_checkpoint import ForeignCheckpoint, Located, Piece
from parakit.checkpoint.formats.torch_save.allow_list import Builder, Path
from parakit.checkpoint.formats.torch_save.archive import Archive, View, view_of
from parakit.checkpoint.formats.torch_save.strided import locate_view
from parakit.checkpoint.formats.torch_save.unpickling import Inert
from parakit.checkpoint.stores.storage import Storage
from parakit.checkpoint.tree.nodes import Foreign, Names, Stored, describe
from parakit.errors import CheckpointError


class TorchSaveCheckpoint(ForeignCheckpoint):
    """One file, or the files that a Hugging Face index lists.

    As with `weights_only`, an object of an unknown class cannot be loaded; the rest of the file can.
    """

    format = "torch"

    def __init__(self, storage: Storage, files: Sequence[str], *, as_folder: bool = False) -> None:
        super().__init__(storage, None if as_folder else files[0])
        self._archives: dict[str, Archive] = {}
        self._names = Names()
        tree: dict[Any, Any] = {}
        for file in files:
            with self._opened(file) as reader:
                part = self._read(file, Archive(reader, 0, reader.size()))
                if repeated := tree.keys() & part.keys():
                    raise ValueError(f"{min(map(repr, repeated))} is in another file of the index too")
                tree.update(part)
        self.tree = tree

    def _read(self, file: str, archive: Archive) -> dict[Any, Any]:
        first_names: dict[View, str] = {}

        def tensor(value: Inert, path: Path) -> Any:
            view = view_of(value)
            if view is None:
                return NotImplemented
            name = self._names.keep(".".join(map(str, path)) or "tensor")
            if view in first_names and 0 not in view.shape:
                self._tie(name, first_names[view])
            else:
                whole = Piece((0,) * len(view.shape), view.shape, 0, file, view)
                self._add(name, view.dtype, view.shape, [whole], 1)
                first_names[view] = name
            return Stored(name)

        root = Builder(len(archive.pickle), tensor, inert=False).build(archive.root())
        self._archives[file] = archive
        if isinstance(root, Foreign):
            raise CheckpointError(
                f"{self.storage.path_of(file)} holds a {describe(root)}, and parakit never runs code "
                "from a checkpoint. If you trust the file, load it with torch.load(path, weights_only=False) "
                "and save its state_dict()."
            )
        if isinstance(root, list | tuple):
            return dict(enumerate(root))
        return root if isinstance(root, dict) else {"tensor" if isinstance(root, Stored) else "value": root}

    def _announce(self, reader: CrcReader, pieces: Sequence[Piece]) -> None:
        if pieces:
            reader.expect(self._archives[pieces[0].file].header_ranges(piece.where for piece in pieces))

    def _find(self, reader: CrcReader, name: str, piece: Piece) -> Located:
        archive = self._archives[piece.file]
        return locate_view(reader, name, piece.where, archive.span_of(piece.where), archive.big_endian)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.storage, list(self._archives), self._file is None), {"format": self.format}


def _reopen(storage: Storage, files: list[str], as_folder: bool) -> TorchSaveCheckpoint:
    return TorchSaveCheckpoint(storage, files, as_folder=as_folder)
