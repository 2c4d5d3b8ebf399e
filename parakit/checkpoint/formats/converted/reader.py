"""A checkpoint that presents another one's tensors as recipes make them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parakit.checkpoint.formats.converted.recipes import Assembler, Recipe
from parakit.checkpoint.formats.reader import Backend, Verification
from parakit.checkpoint.io.fetching import Place, Sink
from parakit.checkpoint.stores.storage import Reader
from parakit.geometry.box import Box
from parakit.geometry.box_array import BoxArray
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.chunks import Chunks
from parakit.planning.load_plan import Read


class ConvertedCheckpoint(Backend):
    """Each move of a recipe is a chunk, so a load plan shows, and reads, only the moves that a rank needs."""

    def __init__(self, stored: Backend, recipes: Mapping[str, Recipe]) -> None:
        self.stored, self._recipes = stored, recipes
        self.format, self.storage, self.identity = stored.format, stored.storage, stored.identity
        self.checksummed = stored.checksummed
        self.tensors = specs = ModelSpecs()
        self.ties = specs.ties
        self._assembler = Assembler(lambda name, box: stored.read_raw(name, box=box))
        self._renamed: dict[str, str] = {}
        self._chunks: dict[str, Chunks] = {}
        first_names: dict[str, str] = {}
        alike: dict[tuple[Box, ...], Chunks] = {}  # Tensors that are cut alike share the work of planning.
        for name, recipe in recipes.items():
            if (source := recipe.copied(lambda source: stored.tensors[source].shape)) is not None:
                self._renamed[name] = source = self._stored_name(source)
                specs[name], self._chunks[name] = stored.tensors[source], stored.chunks(source)
                if first_names.setdefault(source, name) != name:
                    specs.ties[name] = first_names[source]
                continue
            boxes = tuple(move.box for move in recipe.moves) or (Box.whole(recipe.shape),)
            if boxes not in alike:
                filled = [box for box in boxes if box.numel]
                alike[boxes] = Chunks(BoxArray.of(filled, len(recipe.shape)), np.zeros(len(filled), np.int64))
            self._chunks[name] = alike[boxes]
            specs[name] = TensorSpec(recipe.shape, recipe.dtype, Layout(Mesh(rank=1)))

    @property
    def path(self) -> str:
        return self.stored.path

    def chunks(self, name: str) -> Chunks:
        return self._chunks[name]

    def file_of(self, name: str, chunk: int) -> str:
        origin = self._origin(name, chunk)
        return self.stored.file_of(*origin) if origin else "(initialised)"

    def prepare(self, chunks: Iterable[tuple[str, int]]) -> None:
        self.stored.prepare(filter(None, (self._origin(name, chunk) for name, chunk in chunks)))

    def locate(self, name: str, chunk: int) -> Place:
        if name in self._renamed:
            return self.stored.locate(self._renamed[name], chunk)
        recipe = self._recipes[name]
        return self._in_place(recipe, chunk) or Place(_NoFile(), 0, gather=partial(self._gather, recipe))

    def verify(self, **options: Any) -> Verification:
        return self.stored.verify(**options)

    def _stored_name(self, name: str) -> str:
        return self.stored.ties.get(name, name)

    def _origin(self, name: str, chunk: int) -> tuple[str, int] | None:
        """The stored chunk that this one comes from, or the first of several."""
        if name in self._renamed:
            return self._renamed[name], chunk
        recipe = self._recipes[name]
        sources = [recipe.moves[chunk].source] if recipe.moves else recipe.sources
        return next(((self._stored_name(s), 0) for s in sources if self.stored.tensors[s].nbytes), None)

    def _in_place(self, recipe: Recipe, chunk: int) -> Place | None:
        """Where a move lies, if it is one run of a file's bytes."""
        if not recipe.moves or not recipe.moves[chunk].keeps_order:
            return None
        source, box = self._stored_name(recipe.moves[chunk].source), recipe.moves[chunk].source_box
        spec = self.stored.tensors[source]
        steps = [math.prod(spec.shape[dim + 1 :]) for dim in range(box.ndim)]
        span = sum((size - 1) * step for size, step in zip(box.sizes, steps, strict=True)) + 1
        if span != box.numel or len(self.stored.chunks(source)) != 1:
            return None
        place = self.stored.locate(source, 0)
        if place.gather is not None or place.sums is not None:
            return None
        first = sum(at * step for at, step in zip(box.offsets, steps, strict=True))
        return Place(place.reader, place.offset + first * spec.itemsize)

    def _gather(self, recipe: Recipe, read: Read, sink: Sink) -> None:
        wanted = Box(map(int.__add__, read.source.offsets, read.source_offsets), read.sizes)
        recipe = replace(recipe, moves=recipe.moves[read.chunk : read.chunk + 1])
        for box, values in self._assembler.parts(recipe, wanted):
            offsets = map(int.__add__, box.relative_to(wanted).offsets, read.target_offsets)
            sink[Box(offsets, box.sizes).slices] = values


class _NoFile(Reader):
    """For a chunk that is gathered through the stored checkpoint, which opens its own files."""

    def size(self) -> int:
        return 0

    def read_into(self, offset: int, out: memoryview) -> None:
        raise EOFError
