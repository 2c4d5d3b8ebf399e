"""An export of the tensors that recipes make."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from parakit.checkpoint.formats.converted.recipes import Assembler, ReadBox, Recipe
from parakit.checkpoint.formats.export import Export
from parakit.checkpoint.tree.nodes import Stored
from parakit.geometry.box import Box
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec


def export_of(
    recipes: Mapping[str, Recipe],
    read: ReadBox,
    finish_reading: Callable[[], None] = lambda: None,
    buffers: Collection[str] = (),
) -> Export:
    contents = _Converted(recipes, read, finish_reading)
    specs = contents.specs()
    specs.buffers = frozenset(buffers)
    return Export(contents, specs)


def specs_of_recipes(recipes: Mapping[str, Recipe]) -> ModelSpecs:
    whole = Layout(Mesh(rank=1))
    return ModelSpecs(
        {name: TensorSpec(recipe.shape, recipe.dtype, whole) for name, recipe in recipes.items()}
    )


class _Converted:
    def __init__(self, recipes: Mapping[str, Recipe], read: ReadBox, finish: Callable[[], None]) -> None:
        self._recipes, self._assembler, self._finish = recipes, Assembler(read), finish
        self.tree: dict[Any, Any] = {name: Stored(name) for name in recipes}

    def specs(self) -> ModelSpecs:
        return specs_of_recipes(self._recipes)

    def flat(self) -> dict[str, Any]:
        return self.tree

    def read(self, name: str, box: Box) -> np.ndarray:
        return self._assembler.read(self._recipes[name], box)

    def check_what_was_read(self) -> None:
        self._finish()
