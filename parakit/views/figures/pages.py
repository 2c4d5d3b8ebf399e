"""Whole figures of a mesh, a tensor, a model, a save and a load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from parakit.errors import ShardingError
from parakit.geometry.box_array import BoxArray
from parakit.geometry.mesh import Mesh
from parakit.geometry.text import format_count
from parakit.views import text
from parakit.views.figures.charts import draw_rank_bars, draw_traffic
from parakit.views.figures.mesh_panel import draw_mesh
from parakit.views.figures.picture import Picture
from parakit.views.figures.plane import Plane
from parakit.views.figures.sheet import MARGIN, Area, Sheet
from parakit.views.figures.tensor_panel import draw_overlaps, draw_side, gutter_for
from parakit.views.mesh_grid import mesh_grid
from parakit.views.palette import ALERT, MUTED
from parakit.views.scene import Role, Scene, Side, name_mesh
from parakit.views.survey import LoadSurvey, Survey

WIDTH, GAP = 620, 22
_PANEL_HEIGHT, _CHART_HEIGHT = 176, 146
_MOST_PROBLEMS, _MOST_PIECES_LABELLED = 6, 48


@dataclass(frozen=True)
class Focus:
    """What the caller chose to look at. `rank` is one of the side with this `role`, or of the last."""

    dims: Sequence[int] | None = None
    index: Mapping[int, int] | None = None
    rank: int | None = None
    role: Role | None = None


def mesh_page(mesh: Mesh) -> Picture:
    sheet = Sheet(min(max(mesh_grid(mesh).size[0] * 34 + 24 + 2 * MARGIN, 260), WIDTH))
    room = sheet.width - 2 * MARGIN
    sheet.heading(MARGIN, MARGIN + 6, name_mesh(mesh), format_count(mesh.size, "rank"), room, size=11)
    bottom = draw_mesh(sheet, Area(MARGIN, MARGIN + 20, room, 320), mesh, largest_cell=34)
    return sheet.finish(bottom, text.join(text.mesh_lines(mesh)))


def tensor_page(scene: Scene, facts: str, focus: Focus) -> Picture:
    small = scene.spec.layout.mesh.size <= 8
    sheet = Sheet(400 if small else 500)
    area = Area(MARGIN, MARGIN + 24, sheet.width - 2 * MARGIN, _PANEL_HEIGHT)
    sheet.heading(MARGIN, MARGIN + 6, scene.name, facts, area.width, size=11)
    bottom = _draw_alone(sheet, area, scene, focus)
    return sheet.finish(
        bottom, text.join([f"{scene.name}: {facts}", *text.scene_lines(scene, with_pieces=False)])
    )


def survey_page(survey: Survey, name: str, focus: Focus, *, still: str | None = None) -> Picture:
    """One tensor, and the costs of all. A picture that stands in for a widget ends with `still` instead."""
    sheet, scene, room = Sheet(WIDTH), survey.scene(name), WIDTH - 2 * MARGIN
    y = draw_title(sheet, survey.title, " → ".join(survey.meshes), survey.facts)
    if survey.problems:
        y = _draw_problems(sheet, y, survey)
    share = 0.62 if survey.kind == "model" and still is None else 1
    unread = isinstance(survey, LoadSurvey) and scene.transfer is None
    facts = text.tensor_facts(scene) + "; nothing is read" * unread
    sheet.heading(MARGIN, y + 6, name, facts, room * share)
    area = Area(MARGIN, y + 22, room, _PANEL_HEIGHT)
    overlaps = isinstance(survey, LoadSurvey) and scene.transfer is not None and scene.spec.numel > 0
    has_costs = still is None and any(series.any() for series in survey.bytes_by_rank.values())
    if survey.kind == "model":
        bottom = _draw_alone(sheet, area._replace(width=room * share), scene, focus)
        area = Area(MARGIN + room * share + GAP, y + 1, room * (1 - share) - GAP, _PANEL_HEIGHT + 39)
        sheet.lines([(area.left - GAP / 2, y, area.left - GAP / 2, area.bottom)] * has_costs)
    else:
        alone = len(scene.sides) == 1
        bottom = (
            _draw_alone(sheet, area, scene, focus)
            if alone
            else _draw_pair(sheet, area, scene, focus, overlaps)
        )
        area = Area(MARGIN, bottom + 18, room, _CHART_HEIGHT)
        sheet.lines([(MARGIN, bottom + 8, area.right, bottom + 8)] * has_costs)
    if has_costs:
        if isinstance(survey, LoadSurvey):
            draw_traffic(sheet, area._replace(left=area.right - 200, width=200), *survey.traffic(32))
            area = area._replace(width=room - 200 - GAP)
        draw_rank_bars(sheet, area, survey.bytes_by_rank, "all tensors" * (len(survey.specs) > 1))
        bottom = max(bottom, area.bottom)
    if still is not None:
        bottom += 16
        sheet.text(MARGIN, bottom - 2, still, size=7, colour=MUTED)
    lines = [*text.survey_lines(survey), f"{name}: {facts}"]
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


def _draw_alone(sheet: Sheet, area: Area, scene: Scene, focus: Focus) -> float:
    """The only side of a scene, beside its mesh. Returns the bottom."""
    (side,) = scene.sides
    column = area._replace(width=area.width * 0.46 - GAP / 2, height=area.height - 20)
    mesh_bottom = _draw_marks(sheet, column, _draw_side_mesh(sheet, column, scene, side, focus), side)
    panel = Area(column.right + GAP / 2, area.top + 4, area.width - column.width - GAP / 2, area.height)
    return max(mesh_bottom, _draw_panel(sheet, panel, scene, side, focus)[1])


def _draw_pair(sheet: Sheet, area: Area, scene: Scene, focus: Focus, overlaps: bool) -> float:
    """Two sides, each below its mesh, and their overlaps between them. Returns the bottom."""
    count = 2 + overlaps
    share = (area.width - GAP * (count - 1)) / count
    columns = [Area(area.left + place * (share + GAP), area.top, share, 110) for place in range(count)]
    placed = list(zip(scene.sides, (columns[0], columns[-1]), strict=True))
    top = bottom = max(_draw_side_mesh(sheet, column, scene, side, focus) for side, column in placed) + 12
    for side, column in placed:
        plane, below = _draw_panel(sheet, column._replace(top=top, height=area.height), scene, side, focus)
        bottom = max(bottom, _draw_marks(sheet, column, below - 2, side))
    if overlaps and scene.transfer is not None:
        middle, note = columns[1], format_count(len(scene.transfer.pieces), "piece")
        sheet.heading(middle.left, area.top + 5, "Overlaid", note, share, size=8.5)
        for line, words in enumerate(
            ("A frame is a target shard. Each piece in it", "is one read: saving rank → loading rank.")
        ):
            sheet.text(middle.left, area.top + 21 + line * 11, words, size=7, colour=MUTED)
        frame = _frame(plane, middle._replace(top=top, height=area.height))
        draw_overlaps(sheet, frame, scene, plane, _lit_boxes(scene, focus))
    return bottom


def _draw_side_mesh(sheet: Sheet, area: Area, scene: Scene, side: Side, focus: Focus) -> float:
    sheet.heading(area.left, area.top + 5, side.title, text.side_facts(side), area.width, size=8.5)
    below = area._replace(top=area.top + 14, height=area.height - 14)
    ringed = focus.rank if side is _focused_side(scene, focus) else None
    return draw_mesh(sheet, below, side.spec.layout.mesh, idle=side.idle_ranks.tolist(), ringed=ringed)


def _draw_panel(sheet: Sheet, area: Area, scene: Scene, side: Side, focus: Focus) -> tuple[Plane, float]:
    focused = _focused_side(scene, focus)
    lit = _lit_boxes(scene, focus) if focused and focused.spec.shape == side.spec.shape else None
    plane = _plane(scene, side, focus, lit)
    frame = _frame(plane, area)
    draw_side(sheet, frame, side, plane, lit)
    if plane.is_whole and len(plane.shape) <= 2:
        return plane, frame.bottom + 12
    sheet.text(
        frame.left, frame.bottom + 21, f"showing {plane}", size=7, colour=MUTED, room=area.right - frame.left
    )
    return plane, frame.bottom + 24


def _frame(plane: Plane, area: Area) -> Area:
    gutter = gutter_for(plane)
    return plane.fit(area._replace(left=area.left + gutter, width=area.width - gutter))


def _draw_marks(sheet: Sheet, column: Area, y: float, side: Side) -> float:
    for mark in side.marks.values():
        y += 11
        sheet.text(column.left, y + 2, mark, size=7, colour=MUTED, room=column.width)
    return y + 4


def _focused_side(scene: Scene, focus: Focus) -> Side | None:
    if focus.rank is None:
        return None
    side = scene.side(focus.role) or scene.sides[-1]
    if focus.rank not in (mesh := side.spec.layout.mesh):
        raise ShardingError(f"Rank {focus.rank!r} is not in {mesh}, where {scene.name!r} lies.")
    return side


def _lit_boxes(scene: Scene, focus: Focus) -> BoxArray | None:
    side = _focused_side(scene, focus)
    if side is None or focus.rank is None:
        return None
    return side.shards.boxes.take(side.shards.held_by(focus.rank))


def _plane(scene: Scene, side: Side, focus: Focus, lit: BoxArray | None) -> Plane:
    shape = side.spec.shape
    focus = focus if shape == scene.spec.shape else Focus()
    dims = scene.telling_dims(shape) if focus.dims is None else focus.dims
    around = lit[0] if lit is not None and len(lit) else None
    plane = Plane.through(shape, dims, focus.index or {})
    if around is not None:
        index = {dim: at for dim, at in enumerate(around.offsets) if dim not in dims}
        plane = Plane.through(shape, dims, {**index, **(focus.index or {})})
    alike = [other.shards.boxes for other in scene.sides if other.spec.shape == shape]
    if not all(shape):
        return plane
    shown = (
        plane if plane.narrowed(alike, (16, 8), around).is_whole else plane.narrowed(alike, (12, 6), around)
    )
    pieces = 0 if around is None or scene.transfer is None else len(shown.visible(scene.transfer.pieces))
    return plane.narrowed(alike, (8, 6), around) if pieces > _MOST_PIECES_LABELLED else shown
