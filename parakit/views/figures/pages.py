"""Whole figures of a mesh, a tensor, a model, a save and a load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parakit.errors import ShardingError
from parakit.geometry.box_array import BoxArray
from parakit.geometry.mesh import Mesh
from parakit.geometry.text import format_count
from parakit.views import text
from parakit.views.figures.charts import draw_rank_bars, draw_traffic
from parakit.views.figures.mesh_panel import draw_mesh
from parakit.views.figures.plane import Plane
from parakit.views.figures.sheet import MARGIN, Area, Picture, Sheet
from parakit.views.figures.tensor_panel import draw_overlaps, draw_side, gutter_for
from parakit.views.mesh_grid import mesh_grid
from parakit.views.palette import ALERT, MUTED
from parakit.views.scene import Scene, Side, name_mesh
from parakit.views.survey import LoadSurvey, Survey

WIDTH, _GAP = 620, 22
_PANEL_HEIGHT, _CHART_HEIGHT = 176, 140
_MOST_PROBLEMS = 6


@dataclass(frozen=True)
class Focus:
    """What the caller chose to look at."""

    dims: Sequence[int] | None = None
    index: Mapping[int, int] | None = None
    rank: int | None = None


def mesh_page(mesh: Mesh) -> Picture:
    sheet = Sheet(min(max(mesh_grid(mesh).size[0] * 34 + 24 + 2 * MARGIN, 260), WIDTH))
    room = sheet.width - 2 * MARGIN
    sheet.heading(MARGIN, MARGIN + 6, name_mesh(mesh), format_count(mesh.size, "rank"), room, size=11)
    bottom = draw_mesh(sheet, Area(MARGIN, MARGIN + 20, room, 320), mesh, largest_cell=34)
    return sheet.finish(bottom, text.join(text.mesh_lines(mesh)))


def tensor_page(scene: Scene, facts: str, focus: Focus) -> Picture:
    sheet = Sheet(480)
    sheet.heading(MARGIN, MARGIN + 6, scene.name, facts, sheet.width - 2 * MARGIN, size=11)
    bottom = _draw_scene(sheet, MARGIN + 24, scene, focus, overlaps=False, width=sheet.width - 2 * MARGIN)
    lines = [f"{scene.name}: {facts}", *text.scene_lines(scene, with_pieces=False)]
    return sheet.finish(bottom, text.join(lines))


def survey_page(survey: Survey, name: str, focus: Focus, *, costs: bool = True) -> Picture:
    sheet, scene, room = Sheet(WIDTH), survey.scene(name), WIDTH - 2 * MARGIN
    y = draw_title(sheet, survey.title, " → ".join(survey.meshes), survey.facts)
    if survey.problems:
        y = _draw_problems(sheet, y, survey)
    sheet.heading(MARGIN, y + 6, name, text.tensor_facts(scene), room)
    overlaps = isinstance(survey, LoadSurvey) and scene.transfer is not None and scene.spec.numel > 0
    bottom = _draw_scene(sheet, y + 22, scene, focus, overlaps=overlaps, width=room)
    if costs and any(series.any() for series in survey.bytes_by_rank.values()):
        sheet.lines([(MARGIN, bottom + 8, WIDTH - MARGIN, bottom + 8)])
        area = Area(MARGIN, bottom + 18, room, _CHART_HEIGHT)
        if isinstance(survey, LoadSurvey):
            draw_traffic(sheet, area._replace(left=area.right - 200, width=200), *survey.traffic(32))
            area = area._replace(width=room - 200 - _GAP)
        draw_rank_bars(sheet, area, survey.bytes_by_rank)
        bottom = area.bottom
    lines = [*text.survey_lines(survey), f"{name}: {text.tensor_facts(scene)}"]
    return sheet.finish(bottom, text.join([*lines, *text.scene_lines(scene, with_pieces=overlaps)]))


def draw_title(sheet: Sheet, title: str, note: str, facts: Sequence[tuple[str, str]]) -> float:
    """The title, the headline facts and a rule. Returns where the page goes on."""
    sheet.heading(MARGIN, MARGIN + 6, title, note, sheet.width - 2 * MARGIN, size=12)
    line = "  ·  ".join(f"{value} {what}" for value, what in facts)
    sheet.text(MARGIN, MARGIN + 23, line, colour=MUTED)
    sheet.lines([(MARGIN, MARGIN + 35, sheet.width - MARGIN, MARGIN + 35)])
    return MARGIN + 44


def _draw_problems(sheet: Sheet, y: float, survey: Survey) -> float:
    count = len(survey.problems)
    sheet.text(MARGIN, y + 5, f"It will not load: {format_count(count, 'problem')}", bold=True, colour=ALERT)
    lines = list(map(str, survey.problems[:_MOST_PROBLEMS]))
    for line in lines + [f"… and {count - _MOST_PROBLEMS:,} more"] * (count > _MOST_PROBLEMS):
        y += 11.5
        sheet.text(MARGIN, y + 7, line, size=7.5)
    sheet.lines([(MARGIN, y + 19, sheet.width - MARGIN, y + 19)])
    return y + 28


def _draw_scene(
    sheet: Sheet, top: float, scene: Scene, focus: Focus, *, overlaps: bool, width: float
) -> float:
    """One side goes beside its mesh; two go below theirs, with their overlaps between. Returns the bottom."""
    alone = len(scene.sides) == 1
    count = 3 if overlaps else 2
    share = (width - _GAP * (count - 1)) / count
    columns = [Area(MARGIN + place * (share + _GAP), top, share, 0) for place in range(count)]
    mesh_bottom = top
    for side, column in zip(scene.sides, (columns[0], columns[-1]), strict=False):
        sheet.heading(column.left, top + 5, side.title, text.side_facts(side), share, size=8.5)
        area = Area(column.left, top + 14, share, _PANEL_HEIGHT - 20 if alone else 96)
        bottom = draw_mesh(sheet, area, side.spec.layout.mesh, idle=side.idle_ranks.tolist())
        mesh_bottom = max(mesh_bottom, _draw_marks(sheet, column, bottom, side) if alone else bottom)

    lit, panel_top = _lit_boxes(scene, focus.rank), top + 4 if alone else mesh_bottom + 12
    bottom = mesh_bottom
    for side, column in zip(scene.sides, columns[1:] if alone else (columns[0], columns[-1]), strict=False):
        plane = _plane(scene, side, focus, lit, most=(16, int(share // 26)))
        area = _frame(plane, column, panel_top)
        draw_side(sheet, area, side, plane, lit if side.spec.shape == scene.spec.shape else None)
        below = area.bottom + 12
        if not plane.is_whole or len(plane.shape) > 2:
            sheet.text(
                area.left, below + 9, f"showing {plane}", size=7, colour=MUTED, room=column.right - area.left
            )
            below += 12
        bottom = max(
            bottom,
            below
            if alone
            else _draw_marks(
                sheet, column._replace(left=area.left, width=column.right - area.left), below - 4, side
            ),
        )
    if overlaps and scene.transfer is not None:
        note = format_count(len(scene.transfer.pieces), "piece")
        sheet.heading(columns[1].left, top + 5, "Overlaps", note, share, size=8.5)
        for line, words in enumerate(("Each piece is one read:", "saving rank → loading rank.")):
            sheet.text(columns[1].left, top + 21 + line * 11, words, size=7.5, colour=MUTED)
        draw_overlaps(sheet, _frame(plane, columns[1], panel_top), scene, plane, lit)
    return bottom


def _frame(plane: Plane, column: Area, top: float) -> Area:
    gutter = gutter_for(plane)
    return plane.fit(Area(column.left + gutter, top, column.width - gutter, _PANEL_HEIGHT))


def _draw_marks(sheet: Sheet, column: Area, y: float, side: Side) -> float:
    for mark in side.marks.values():
        y += 11
        sheet.text(column.left, y + 2, mark, size=7, colour=MUTED, room=column.width)
    return y + 4


def _lit_boxes(scene: Scene, rank: int | None) -> BoxArray | None:
    if rank is None:
        return None
    side = scene.sides[-1]
    if rank not in side.spec.layout.mesh:
        raise ShardingError(f"Rank {rank!r} is not in {side.spec.layout.mesh}, where {scene.name!r} lies.")
    return side.shards.boxes.take(side.shards.held_by(rank))


def _plane(scene: Scene, side: Side, focus: Focus, lit: BoxArray | None, most: tuple[int, int]) -> Plane:
    shape = side.spec.shape
    focus = focus if shape == scene.spec.shape else Focus()
    dims = scene.telling_dims(shape) if focus.dims is None else focus.dims
    around = lit[0] if lit is not None and len(lit) and focus.rank is not None else None
    plane = Plane.through(shape, dims, focus.index or {})
    if around is not None and focus.index is None:
        plane = Plane.through(shape, dims, {d: at for d, at in enumerate(around.offsets) if d not in dims})
    alike = [other.shards.boxes for other in scene.sides if other.spec.shape == shape]
    return plane.narrowed(alike, most, around) if np.all(shape) else plane
