"""A mesh as a grid of ranks."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from parakit.geometry.mesh import Mesh
from parakit.views.figures.sheet import Area, Sheet, text_width
from parakit.views.mesh_grid import mesh_grid
from parakit.views.palette import INK, MANY_RANKS, MUTED, PAPER, rank_colour

_GUTTER = 24
_SMALLEST_COLOURED, _SMALLEST_RING = 4, 5


def draw_mesh(
    sheet: Sheet,
    area: Area,
    mesh: Mesh,
    *,
    idle: Collection[int] = (),
    ringed: int | None = None,
    largest_cell: float = 26,
) -> float:
    """Draws the mesh at the top left of `area`, with `idle` ranks hollow. Returns its bottom."""
    grid = mesh_grid(mesh)
    columns, rows = grid.size
    cell = min((area.width - _GUTTER) / columns, (area.height - _GUTTER) / rows, largest_cell)
    gap = min(max(cell / 10, 0.5), 2) if cell > 2 else 0
    size = min(cell * 0.42, 10, (cell - gap - 1.5) / text_width(str(mesh.world_size - 1), 1))
    numbered = size >= 4.5
    left = area.left + (_GUTTER if grid.down else 0)
    top = area.top + (_GUTTER if numbered and grid.ticks else 14)
    sides = np.full(mesh.size, cell - gap)
    cells = np.stack([left + grid.columns * cell, top + grid.rows * cell, sides, sides], axis=1)
    hollow = np.isin(mesh.ranks, list(idle))
    colours = np.array(
        [rank_colour(rank) if cell >= _SMALLEST_COLOURED else MANY_RANKS for rank in mesh.ranks]
    )
    sheet.rectangles(cells[~hollow], colours[~hollow])
    outline = {"linewidths": min(cell / 12, 1.2), "linestyles": "--" if cell > 8 else "-"}
    sheet.rectangles(cells[hollow], PAPER, edge=colours[hollow], **outline)

    middle = (cell - gap) / 2
    if ringed is not None:
        (x, y, _, _), half = cells[mesh.ranks.index(ringed)], max(middle, _SMALLEST_RING / 2)
        ring = [(x + middle - half, y + middle - half, 2 * half, 2 * half)]
        sheet.rectangles(ring, "none" if ringed in idle else rank_colour(ringed), edge=INK, linewidths=1)
    if numbered:
        for rank, (x, y, _, _), empty in zip(mesh.ranks, cells, hollow, strict=True):
            colour = MUTED if empty else INK
            sheet.text(x + middle, y + middle, str(rank), size=size, align="center", colour=colour)
        small = min(size, 7)
        for column, row, text in grid.ticks:
            if row < 0:
                sheet.text(
                    left + column * cell + middle, top - 6, text, size=small, colour=MUTED, align="center"
                )
            else:
                x, y = left + (column + 1) * cell - 3, top + row * cell + middle
                sheet.text(x, y, text, size=small, colour=MUTED, align="right")
        for column, row, text in grid.captions:
            x, y, room = left + column * cell, top + (row + 1) * cell - 5.5, (mesh.shape[-1] + 0.8) * cell
            sheet.text(x, y, text, size=small, colour=MUTED, room=room)

    blocks = f"   blocks: {', '.join(mesh.axis_names[:-2])}" if len(mesh.shape) > 2 and not numbered else ""
    sheet.text(left, area.top + 6, f"{grid.across} →{blocks}", room=area.right - left)
    if grid.down:
        room = max(rows * cell, 44)
        sheet.text(area.left + 4, top, f"← {grid.down}", align="right", upright=True, room=room)
    return top + max(rows * cell, min(text_width(f"← {grid.down}", 8), 44))
