"""How a tensor is made from stored ones: by moving boxes of them, or by a computation on all of them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from parakit.checkpoint.io.fetching import raw_array
from parakit.checkpoint.io.streams import slabs
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES

ReadBox = Callable[[str, Box], np.ndarray]
"""Gives the raw elements in a box of a stored tensor."""
Computation = Callable[[ReadBox], Mapping[str, np.ndarray]]
"""Reads whole stored tensors, and gives the raw elements of one or more others by name."""


class Move(NamedTuple):
    """Fills `box` with the elements of the stored tensor `source` that start at `corner`.

    Dim i of the box runs along the source's dim `dims[i]`. None is for a dim that has one element.
    """

    box: Box
    source: str
    corner: tuple[int, ...]
    dims: tuple[int | None, ...]

    @classmethod
    def whole(cls, source: str, shape: tuple[int, ...]) -> Move:
        return cls(Box.whole(shape), source, (0,) * len(shape), tuple(range(len(shape))))

    @property
    def source_box(self) -> Box:
        sizes = dict(zip(self.dims, self.box.sizes, strict=True))
        return Box(self.corner, (sizes.get(dim, 1) for dim in range(len(self.corner))))

    @property
    def keeps_order(self) -> bool:
        """Whether the elements follow one another as they do in the source."""
        dims = [dim or 0 for dim, size in zip(self.dims, self.box.sizes, strict=True) if size > 1]
        return dims == sorted(dims)

    def within(self, box: Box) -> Move | None:
        """The part of this move that falls into a box."""
        part = self.box.intersect(box)
        if part is None:
            return None
        skipped = dict(zip(self.dims, part.relative_to(self.box).offsets, strict=True))
        return self._replace(
            box=part, corner=tuple(at + skipped.get(d, 0) for d, at in enumerate(self.corner))
        )

    def parts(self, read: ReadBox, itemsize: int) -> Iterator[tuple[Box, np.ndarray]]:
        """Boxes that make up this one, with their elements. The source is read once, in its own order."""
        taken = [dim for dim in self.dims if dim is not None]
        order = [*taken, *(dim for dim in range(len(self.corner)) if dim not in taken)]
        whole = self.source_box
        for slab in slabs(whole, itemsize):
            inner = slab.relative_to(whole).offsets
            offsets = (
                at + (0 if d is None else inner[d]) for at, d in zip(self.box.offsets, self.dims, strict=True)
            )
            box = Box(offsets, (1 if dim is None else slab.sizes[dim] for dim in self.dims))
            yield box, read(self.source, slab).transpose(order).reshape(box.sizes)


@dataclass(frozen=True)
class Recipe:
    """A tensor that `moves` tile, or else that is what `computation` gives as `key` from `sources`."""

    shape: tuple[int, ...]
    dtype: str
    moves: tuple[Move, ...] = ()
    computation: Computation | None = None
    key: str = ""
    sources: tuple[str, ...] = ()

    @classmethod
    def copy_of(cls, source: str, shape: tuple[int, ...], dtype: str) -> Recipe:
        return cls(shape, dtype, (Move.whole(source, shape),))

    def copied(self, shape_of: Callable[[str], tuple[int, ...]]) -> str | None:
        """The stored tensor that this one is just another name for, if any."""
        if len(self.moves) != 1:
            return None
        source = self.moves[0].source
        return source if self.moves[0] == Move.whole(source, shape_of(source)) else None


class Assembler:
    """Follows recipes. It holds the results of one computation at a time."""

    def __init__(self, read: ReadBox) -> None:
        self._read, self._lock = read, threading.Lock()
        self._computation: Computation | None = None
        self._results: Mapping[str, np.ndarray] = {}

    def parts(self, recipe: Recipe, box: Box) -> Iterator[tuple[Box, np.ndarray]]:
        """Small boxes that make up a box of the tensor, with their raw elements."""
        itemsize = ITEMSIZES[recipe.dtype]
        if recipe.computation is None:
            for move in recipe.moves:
                if part := move.within(box):
                    yield from part.parts(self._read, itemsize)
            return
        with self._lock:
            if self._computation is not recipe.computation:
                self._computation, self._results = None, {}
                self._computation, self._results = recipe.computation, recipe.computation(self._read)
            whole = self._results[recipe.key]
        for slab in slabs(box, itemsize):
            yield slab, np.asarray(whole[slab.slices])

    def read(self, recipe: Recipe, box: Box) -> np.ndarray:
        """The raw elements of a box, in one piece."""
        out = raw_array(box.sizes, ITEMSIZES[recipe.dtype])
        for part, values in self.parts(recipe, box):
            if part == box and values.flags.c_contiguous:
                return values
            out[part.relative_to(box).slices] = values
        return out
