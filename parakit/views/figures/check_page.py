"""A check: the error of each output and gradient by depth, beside its tolerance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from parakit.geometry.text import format_count
from parakit.views import text
from parakit.views.figures.charts import draw_key
from parakit.views.figures.pages import WIDTH, draw_title
from parakit.views.figures.picture import Picture
from parakit.views.figures.sheet import MARGIN, Area, Sheet, spaced, text_width
from parakit.views.palette import ALERT, HEAT, MUTED, PANEL, RULE

if TYPE_CHECKING:
    from parakit.sharding.checks.report import CheckReport, Comparison

_HEIGHT, _AXIS, _DOT = 104, 34, 2.2
_PANELS = (
    ("Forward pass", "outputs, from the input to the loss", ("output", "loss")),
    ("Backward pass", "gradients, from the loss back to the input", ("input gradient", "gradient")),
)


def check_page(report: CheckReport) -> Picture:
    sheet, room = Sheet(WIDTH), WIDTH - 2 * MARGIN
    rows = [row for row in report.comparisons if row.verdict != "not compared"]
    first = report.difference
    facts = [(f"{len(rows):,}", "compared"), (f"{sum(row.verdict == 'differs' for row in rows):,}", "differ")]
    if first is not None:
        facts.append(("first:", first.subject))
    title = "The same model" if report.ok else "Not the same model"
    y = draw_title(sheet, title, f"in {report.dtype} on {format_count(report.ranks, 'rank')}", facts)

    sizes = [size for row in rows if row.kind != "parameter" for size in (row.error, row.tolerance)]
    powers = [math.log10(size) for size in sizes if 0 < size < math.inf]
    span = max(math.floor(min(powers, default=-8)), -10), min(max(math.ceil(max(powers, default=0)), -4), 1)
    for heading, note, kinds in _PANELS:
        sheet.heading(MARGIN, y + 5, heading, note, room)
        area = Area(MARGIN + _AXIS, y + 17, room - _AXIS, _HEIGHT)
        _draw_errors(sheet, area, [row for row in rows if row.kind in kinds], span, first)
        y = area.bottom + 24
    key = {"relative error": HEAT[2], "beyond its tolerance": ALERT, "what rounding explains": HEAT[0]}
    y = draw_key(sheet, MARGIN + _AXIS, y + 2, key)
    return sheet.finish(y + 2, text.join(repr(report).splitlines()))


def _draw_errors(
    sheet: Sheet, area: Area, rows: Sequence[Comparison], span: tuple[int, int], first: Comparison | None
) -> None:
    """Errors on a log scale of these powers of ten. An error of zero has a line of its own beneath them."""
    low, high = span
    step = area.height / (high - low + 1)

    def height(error: float) -> float:
        power = min(max(math.log10(error), low), high) if error else low - 1
        return area.top + (high - power) * step

    sheet.rectangles([area], PANEL)
    width = area.width / max(len(rows), 1)
    centres = [area.left + (place + 0.5) * width for place in range(len(rows))]
    tops = [height(row.tolerance) for row in rows]
    bands = [(x - width / 2, top, width, area.bottom - top) for x, top in zip(centres, tops, strict=True)]
    sheet.rectangles(bands, HEAT[0], antialiased=False)
    for power in range(high, low - 1, -1 if step >= 10 else -2):
        y = height(10.0**power)
        sheet.lines([(area.left, y, area.right, y)], RULE, 0.3)
        sheet.text(area.left - 5, y, f"1e{power}" if power else "1", size=6.5, colour=MUTED, align="right")
    sheet.text(area.left - 5, area.bottom, "0", size=6.5, colour=MUTED, align="right")
    dot = _DOT if width > 2 else _DOT * 0.7
    points = [(x, height(row.error)) for x, row in zip(centres, rows, strict=True)]
    diamonds = [[(x - dot, y), (x, y - dot), (x + dot, y), (x, y + dot)] for x, y in points]
    sheet.polygons(diamonds, [ALERT if row.verdict == "differs" else HEAT[2] for row in rows])
    _draw_blocks(sheet, area, rows, centres)
    if first is not None and first in rows:
        x = centres[rows.index(first)]
        sheet.lines([(x, area.top, x, area.bottom)], ALERT, 0.7)
        side = 1 if x < area.centre[0] else -1
        name, align = first.module or "the model", "left" if side > 0 else "right"
        place = (x + 4 * side, area.bottom - 8)
        sheet.text(*place, name, size=7.5, colour=ALERT, bold=True, align=align, room=area.width / 2 - 8)


def _draw_blocks(sheet: Sheet, area: Area, rows: Sequence[Comparison], centres: Sequence[float]) -> None:
    """Names the stretches of the axis: numbered blocks, and the modules outside them."""
    stretches: list[tuple[str, list[float]]] = []
    for row, x in zip(rows, centres, strict=True):
        parts = row.module.split(".")
        end = next((place + 1 for place, part in enumerate(parts) if part.isdigit()), None)
        name = "loss" if row.kind == "loss" else ".".join(parts[max(end - 2, 0) : end]) if end else parts[-1]
        if not stretches or stretches[-1][0] != name:
            stretches.append((name, []))
        stretches[-1][1].append(x)
    half = area.width / max(len(rows), 1) / 2
    sheet.lines(
        [(xs[0] - half, area.bottom, xs[0] - half, area.bottom + 4) for _, xs in stretches], MUTED, 0.4
    )
    named = [(name, sum(xs) / len(xs), min(text_width(name, 6.5) + 1, 90)) for name, xs in stretches if name]
    places = [min(max(x, area.left + size / 2), area.right - size / 2) for _, x, size in named]
    for index in spaced(places, [size + 6 for *_, size in named]):
        name = named[index][0]
        sheet.text(places[index], area.bottom + 10, name, size=6.5, colour=MUTED, align="center", room=90)
