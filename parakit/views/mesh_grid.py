"""Where each rank of a mesh goes on the page."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from parakit.geometry.mesh import Ints, Mesh

_ASPECT = 2.0
# Meshes up to this size are never wrapped, and have room for a number on every row and column.
_SMALL = 8
_NUMBERED = 128


@dataclass(frozen=True, eq=False)
class MeshGrid:
    """The cell of each of `mesh.ranks`, in a grid with one free row or column between blocks.

    The last axis runs across and the one before it down. Further axes, and axes too long for the page,
    make blocks. `ticks` are (column, row, text) in the free cells, and `captions` name the blocks.
    """

    columns: Ints
    rows: Ints
    across: str
    down: str
    ticks: list[tuple[int, int, str]]
    captions: list[tuple[int, int, str]]

    @property
    def size(self) -> tuple[int, int]:
        return int(self.columns.max()) + 1, int(self.rows.max()) + 1


@lru_cache(maxsize=32)
def mesh_grid(mesh: Mesh) -> MeshGrid:
    *outer, last = mesh.axis_names
    places = np.arange(mesh.grid.size)
    if not outer:
        # Cells too small for numbers do best in a wide grid.
        power = (round if mesh.size <= _NUMBERED else math.ceil)(math.log2(mesh.size * _ASPECT) / 2)
        width = min(mesh.size, max(_SMALL, 1 << power))
        ticks = [(column, -1, str(column)) for column in range(width) if width == mesh.size]
        return MeshGrid(places % width, places // width, last, "", ticks, [])

    width, length = mesh.shape[-1], mesh.shape[-2]
    height, side_by_side = _blocks(width, length, mesh.size // (width * length))
    per_plane = -(-length // height)
    plane, down = np.divmod(places // width, length)
    block = plane * per_plane + down // height
    columns = block % side_by_side * (width + 1) + places % width
    rows = block // side_by_side * (height + 1) + down % height
    ticks, captions = [], []
    if mesh.size <= _NUMBERED:
        for place in range(0, mesh.size, width):
            column, row = int(columns[place]), int(rows[place])
            ticks.append((column - 1, row, str(down[place])))
            if len(outer) > 1 and down[place] == 0:
                coordinate = list(mesh.coordinate(mesh.ranks[place]).items())[:-2]
                captions.append((column, row - 1, ", ".join(f"{axis}={at}" for axis, at in coordinate)))
            elif len(outer) == 1 and row == 0:
                ticks += [(column + step, -1, str(step)) for step in range(width)]
    return MeshGrid(columns, rows, last, outer[-1], ticks, captions)


def _blocks(width: int, length: int, planes: int) -> tuple[int, int]:
    """The rows of a block, and the blocks side by side, that give the largest cells."""

    def extent(choice: tuple[int, int]) -> float:
        height, side_by_side = choice
        count = planes * -(-length // height)
        longest = max(side_by_side * (width + 1) / _ASPECT, -(-count // side_by_side) * (height + 1))
        # A plane is cut up only for cells that are much larger.
        return longest * (1 if height == length else 1.6)

    heights = [length] + [1 << power for power in range(3, (length - 1).bit_length())]
    heights += [-(-length // 2)] * (length > _SMALL)
    choices = [(height, n + 1) for height in heights for n in range(min(planes * -(-length // height), 256))]
    return min(choices, key=extent)
