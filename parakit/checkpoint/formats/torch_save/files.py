"""What the readers of one `torch.save` file and of many have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parakit.checkpoint.formats.crc import CrcReader
from parakit.checkpoint.formats.foreign_checkpoint import ForeignCheckpoint, Located, Piece
from parakit.checkpoint.formats.torch_save.allow_list import Builder, Path
from parakit.checkpoint.formats.torch_save.archive import Archive, View, view_of
from parakit.checkpoint.formats.torch_save.shares import Share, share_of
from parakit.checkpoint.formats.torch_save.strided import Strided, locate_view
from parakit.checkpoint.formats.torch_save.unpickling import Inert
from parakit.checkpoint.io.fetching import WINDOW, raw_array
from parakit.checkpoint.io.streams import slabs
from parakit.checkpoint.stores.storage import Storage
from parakit.checkpoint.tree.nodes import Foreign, Names, Stored, describe
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES


@dataclass(frozen=True)
class Dense:
    """A plain tensor in the file of a rank."""

    view: View
    file: str
    rank: int = 0

    def piece(self, box: Box | None = None) -> Piece:
        """As the chunk at `box` of a larger tensor; by default, as all of one."""
        offsets = (0,) * len(self.view.shape) if box is None else box.offsets
        return Piece(offsets, self.view.shape, self.rank, self.file, self.view)


class TorchFiles(ForeignCheckpoint):
    """As with `weights_only`, an object of an unknown class cannot be loaded; the rest of its file can."""

    format = "torch"

    def __init__(self, storage: Storage, file: str | None, arguments: tuple[Any, ...]) -> None:
        """`arguments` are those of the subclass, with which a copy opens the files again."""
        super().__init__(storage, file)
        self._arguments = arguments
        self._archives: dict[str, Archive] = {}
        self._names = Names()
        self._first_names: dict[Any, str] = {}

    def _parse(self, file: str, leaf: Callable[[View | Share, Path], Any]) -> dict[Any, Any]:
        """The tree of one file, with what `leaf` makes of each tensor."""

        def tensor(value: Inert, path: Path) -> Any:
            found = view_of(value) or share_of(value)
            return NotImplemented if found is None else leaf(found, path)

        with self._opened(file) as reader:
            archive = self._archives[file] = Archive(reader, 0, reader.size())
            root = Builder(len(archive.pickle), tensor, inert=False).build(archive.root())
        if isinstance(root, Foreign):
            raise CheckpointError(
                f"{self.storage.path_of(file)} holds a {describe(root)}, and parakit never runs code "
                "from a checkpoint. If you trust the file, load it with torch.load(path, weights_only=False) "
                "and save its state_dict()."
            )
        if isinstance(root, list | tuple):
            return dict(enumerate(root))
        is_tensor = isinstance(root, Stored | Dense | Share)
        return root if isinstance(root, dict) else {"tensor" if is_tensor else "value": root}

    def _parse_rank(self, file: str, rank: int) -> dict[Any, Any]:
        """The tree of one file, with a `Dense` or a `Share` for each tensor."""
        return self._parse(
            file, lambda found, _: found if isinstance(found, Share) else Dense(found, file, rank)
        )

    def _store(
        self, name: str, dtype: str, shape: tuple[int, ...], pieces: list[Piece], world_size: int
    ) -> Stored:
        """Lists a tensor, or ties it to the one that has the same pieces."""
        name = self._names.keep(name)
        first = self._first_names.setdefault((shape, *pieces), name)
        if first != name and 0 not in shape:
            self._tie(name, first)
        else:
            self._add(name, dtype, shape, pieces, world_size)
        return Stored(name)

    def _store_whole(self, name: str, dense: Dense, world_size: int) -> Stored:
        return self._store(name, dense.view.dtype, dense.view.shape, [dense.piece()], world_size)

    def _are_equal(self, one: Dense, other: Dense) -> bool:
        """Whether two tensors have the same bits. They are read only if the files' CRCs do not tell."""
        if (one.view.dtype, one.view.shape) != (other.view.dtype, other.view.shape):
            return False
        sums = [self._archives[dense.file].sum_of(dense.view) for dense in (one, other)]
        if sums[0] and sums[0] == sums[1] and one.view[1:] == other.view[1:]:
            return True
        boxes = slabs(Box.whole(one.view.shape), ITEMSIZES[one.view.dtype], WINDOW)
        return all(np.array_equal(self._elements(one, box), self._elements(other, box)) for box in boxes)

    def _elements(self, dense: Dense, box: Box) -> np.ndarray:
        raw, archive = raw_array(box.sizes, ITEMSIZES[dense.view.dtype]), self._archives[dense.file]
        with self._opened(dense.file) as reader:
            start = archive.span_of(dense.view).start
            Strided(reader, start, dense.view, archive.big_endian).copy(box, raw, (0,) * box.ndim)
        return raw

    def _announce(self, reader: CrcReader, pieces: Sequence[Piece]) -> None:
        if pieces:
            reader.expect(self._archives[pieces[0].file].header_ranges(piece.where for piece in pieces))

    def _find(self, reader: CrcReader, name: str, piece: Piece) -> Located:
        archive = self._archives[piece.file]
        return locate_view(reader, name, piece.where, archive.span_of(piece.where), archive.big_endian)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments, {"format": self.format}
