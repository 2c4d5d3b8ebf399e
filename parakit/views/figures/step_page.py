"""A dry run with a batch: a step's memory and its time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from parakit.errors import ShardingError
from parakit.geometry.text import format_bytes
from parakit.planning.step_time import format_seconds
from parakit.views import text
from parakit.views.figures.charts import draw_key
from parakit.views.figures.pages import GAP, WIDTH, draw_title
from parakit.views.figures.picture import Picture
from parakit.views.figures.sheet import MARGIN, Area, Sheet
from parakit.views.figures.step_charts import draw_curve, draw_lanes, draw_notes
from parakit.views.palette import MEMORY_COLOURS, MUTED
from parakit.views.scene import name_mesh
from parakit.views.steps import Curve, curve_of, name_limit, name_positions, parts_of, timeline_of

if TYPE_CHECKING:
    from parakit.sharding.simulate.result import MemoryProfile, SimulatedRun

_CURVE_HEIGHT, _TABLE_WIDTH, _ROW = 182, 176, 11.5


def step_page(run: SimulatedRun, rank: int | None) -> Picture:
    """The curve is that of `rank`, or of the fullest one."""
    profile = run.fullest if rank is None else next((each for each in run.memory if rank in each.ranks), None)
    if profile is None:
        raise ShardingError(f"Rank {rank!r} is not in {run.mesh}.")
    sheet, time = Sheet(WIDTH), run.timing
    facts = [
        (format_bytes(run.fullest.peak_bytes), f"at the peak, which {'fits' if run.fits else 'does not fit'}")
    ]
    facts += [(format_seconds(time.seconds), "a step"), (f"{time.tokens_per_second:,.0f}", "tokens a second")]
    facts.append((f"{time.utilisation:.0%}", "utilisation"))
    y = draw_title(sheet, "Dry run", f"{name_mesh(run.mesh)}, on {run.hardware.name}", facts)
    y = draw_time(sheet, draw_memory(sheet, y, run, profile) + 10, run)
    y = draw_notes(sheet, y + 4, list(run.assumptions))
    return sheet.finish(y, text.join(repr(run).splitlines()))


def draw_memory(sheet: Sheet, y: float, run: SimulatedRun, profile: MemoryProfile) -> float:
    """The curve of some ranks, and beside it what they hold at the peak. Returns the bottom."""
    curve, area = (
        curve_of(run, profile),
        Area(MARGIN, y, WIDTH - 2 * MARGIN - _TABLE_WIDTH - GAP, _CURVE_HEIGHT),
    )
    draw_curve(sheet, area, curve, run.hardware.usable_memory, name_limit(run.hardware))
    _draw_peak(sheet, Area(area.right + GAP, y, _TABLE_WIDTH, _CURVE_HEIGHT), curve)
    return area.bottom


def draw_time(sheet: Sheet, y: float, run: SimulatedRun) -> float:
    """Where the time goes, and the timeline. Returns the bottom."""
    time, room = run.timing, WIDTH - 2 * MARGIN
    sheet.heading(
        MARGIN, y + 5, f"Where {format_seconds(time.seconds)} go", "by a model of the hardware", room
    )
    x, key = float(MARGIN), {}
    for name, seconds, colour in parts_of(time):
        sheet.rectangles([(x, y + 14, seconds / time.seconds * room, 8)], colour)
        x += seconds / time.seconds * room
        key[f"{name} {format_seconds(seconds)}"] = colour
    y = draw_key(sheet, MARGIN, y + 31, key) + 12
    sheet.heading(MARGIN, y + 5, "One step", "", room)
    return draw_lanes(sheet, y + 19, timeline_of(time, name_positions(run)))


def _draw_peak(sheet: Sheet, area: Area, curve: Curve) -> None:
    def row(y: float, name: str, size: int, indent: float = 0) -> None:
        sheet.text(area.left + indent, y, name, size=7, room=area.width - indent - 36)
        sheet.text(area.right, y, format_bytes(size), size=7, colour=MUTED, align="right")

    y = area.top + 5
    sheet.heading(area.left, y, "At the peak", "", area.width)
    for (name, colour), size in reversed(
        list(zip(MEMORY_COLOURS.items(), curve.bytes[:, curve.peak], strict=True))
    ):
        y += _ROW
        sheet.rectangles([(area.left, y - 1.5, 7, 7)], colour)
        row(y + 2, name, size, 10)
    y += _ROW + 10
    sheet.heading(area.left, y, "Modules that hold most", "", area.width)
    for name, size in curve.modules:
        y += _ROW
        row(y + 2, name, size)
