"""What a conversion writes: a tree, the specs of its tensors, and a stream of their bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from parakit.checkpoint.formats.elements import cast
from parakit.checkpoint.io.fetching import WINDOW, bytes_of
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.io.streams import slabs
from parakit.geometry.box import Box
from parakit.geometry.spec import ModelSpecs


class Exported(Protocol):
    """What an export reads from: a tree, its leaves by dotted path, and the elements of its tensors."""

    tree: dict[Any, Any]

    def specs(self) -> ModelSpecs: ...
    def flat(self) -> dict[str, Any]: ...
    def read(self, name: str, box: Box) -> np.ndarray: ...
    def check_what_was_read(self) -> None: ...


class Export:
    """`specs` have the dtypes and layouts to write, which may differ from those of `contents`."""

    def __init__(self, contents: Exported, specs: ModelSpecs) -> None:
        self.contents, self.tree, self.specs = contents, contents.tree, specs
        self.nbytes = sum(spec.nbytes for spec in specs.untied().values())
        self.progress = Progress("", 0, False)
        self._saved = contents.specs()

    def read(self, name: str, box: Box) -> np.ndarray:
        saved, wanted = self._saved[name], self.specs[name]
        if saved.dtype == wanted.dtype:
            return self.contents.read(name, box)
        parts = (self.contents.read(name, part) for part in slabs(box, saved.itemsize))
        return np.concatenate([cast(raw.reshape(-1), saved.dtype, wanted.dtype, name) for raw in parts])

    def blocks(self, name: str, box: Box) -> Iterator[memoryview]:
        """The bytes of a box, in parts that stay in cache between being summed and being written."""
        for slab in slabs(box, self.specs[name].itemsize):
            data = bytes_of(self.read(name, slab))
            for start in range(0, len(data), WINDOW):
                yield data[start : start + WINDOW]
            self.progress.add(len(data))

    def finish_reading(self) -> None:
        """Comes before the commit: damaged values must not get fresh checksums."""
        self.contents.check_what_was_read()
