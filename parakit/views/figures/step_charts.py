"""A step's memory as a curve, and its work as lanes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from parakit.geometry.text import format_bytes
from parakit.planning.step_time import format_seconds
from parakit.views.figures.charts import draw_key, round_steps
from parakit.views.figures.sheet import MARGIN, Area, Sheet, text_width
from parakit.views.palette import ALERT, INK, MEMORY_COLOURS, MUTED, PANEL, PAPER, RULE
from parakit.views.steps import Curve, Timeline

_SIZE, _THINNEST = 6.5, 0.25
_MOST_MARKS = 600


def draw_curve(sheet: Sheet, area: Area, curve: Curve, limit: int, limit_name: str) -> None:
    """The kinds of memory stacked over one step, with its phases beneath."""
    sheet.heading(area.left, area.top + 5, "Memory over one step", curve.name, area.width)
    plot = Area(area.left + 36, area.top + 26, area.width - 36, area.height - 42)
    # A limit that is far above the curve would flatten it.
    shows_limit = limit < curve.peak_bytes * 3
    top = max(curve.peak_bytes, limit * shows_limit, 2)
    scale = plot.height / top
    for step in round_steps(top):
        y = plot.bottom - step * scale
        sheet.lines([(plot.left, y, plot.right, y)], PANEL if step else RULE)
        sheet.text(plot.left - 4, y, format_bytes(step), size=_SIZE, colour=MUTED, align="right")

    xs = plot.left + np.array(curve.at) * plot.width
    edges = plot.bottom - np.vstack([np.zeros(len(xs)), curve.bytes.cumsum(axis=0)]) * scale
    areas = [
        np.stack([np.concatenate([xs, xs[::-1]]), np.concatenate([upper, lower[::-1]])], axis=1)
        for lower, upper in pairwise(edges)
    ]
    sheet.polygons(areas, list(MEMORY_COLOURS.values()))
    spans = [
        Area(plot.left + a * plot.width, plot.bottom + 2, (b - a) * plot.width, 2.5)
        for *_, a, b in curve.phases
    ]
    sheet.rectangles(spans, [colour for _, colour, *_ in curve.phases])
    for span, (name, *_) in zip(spans, curve.phases, strict=True):
        if text_width(name, _SIZE) + 3 < span.width:
            sheet.text(span.centre[0], plot.bottom + 11, name, size=_SIZE, colour=MUTED, align="center")

    name = f"peak {format_bytes(curve.peak_bytes)}"
    half = text_width(name, 7, True) / 2
    x, y = xs[curve.peak], edges[-1, curve.peak]
    centre = float(np.clip(x, plot.left + half, plot.right - half))
    sheet.rectangles([(x - 1.5, y - 1.5, 3, 3)], INK)
    sheet.text(centre, y - 7, name, size=7, bold=True, align="center")
    if shows_limit:
        y = plot.bottom - limit * scale
        sheet.lines([(plot.left, y, plot.right, y)], ALERT, 0.9)
        x, align = (plot.left + 3, "left") if centre > plot.centre[0] else (plot.right - 3, "right")
        sheet.text(x, y - 6, limit_name, size=7, colour=ALERT, align=align, room=abs(centre - x) - half - 4)


def draw_lanes(
    sheet: Sheet,
    y: float,
    timeline: Timeline,
    name_time: Callable[[float], str] = format_seconds,
    idle: str = "idle",
) -> float:
    """A key, and a row of bars for each lane. What no bar covers is idle. Returns the bottom."""
    y = draw_key(sheet, MARGIN, y, dict(timeline.kinds) | {idle: RULE}) + 9
    lanes, length = timeline.lanes, max(timeline.length, 1e-12)
    row = float(np.clip(260 / max(len(lanes), 1), 4, 22))
    gutter = min(max((text_width(name, 7) for name, _ in lanes), default=0), 120) + 7
    plot = Area(MARGIN + gutter, y, sheet.width - 2 * MARGIN - gutter, row * len(lanes))
    scale, colours = plot.width / length, [colour for _, colour in timeline.kinds]
    is_sparse = sum(len(bars) for _, bars in lanes) <= _MOST_MARKS
    for place, (name, bars) in enumerate(lanes):
        top, height = plot.top + (place + 0.1) * row, row * 0.8
        areas = [
            Area(plot.left + bar.start * scale, top, max((bar.end - bar.start) * scale, _THINNEST), height)
            for bar in bars
        ]
        sheet.rectangles([(plot.left, top, plot.width, height)], RULE, alpha=0.55)
        widths = [0.4 * (area.width > 3) for area in areas]
        sheet.rectangles(areas, [colours[bar.kind] for bar in bars], edge=PAPER, linewidths=widths)
        if place % int(np.ceil(9 / row)) == 0:
            sheet.text(MARGIN, top + height / 2, name, size=7, room=gutter - 6)
        for area, bar in zip(areas, bars, strict=True):
            if is_sparse and bar.mark and height >= 7 and text_width(bar.mark, 6) + 1.5 < area.width:
                sheet.text(*area.centre, bar.mark, size=6, align="center")
    for step in round_steps(length):
        x = plot.left + step * scale
        sheet.lines([(x, plot.bottom, x, plot.bottom + 3)])
        align = "right" if x + text_width(name_time(step), _SIZE) / 2 > plot.right else "center"
        sheet.text(x, plot.bottom + 9, name_time(step), size=_SIZE, colour=MUTED, align=align)
    return plot.bottom + 14


def draw_notes(sheet: Sheet, y: float, notes: list[str], colour: str = MUTED) -> float:
    """Sentences, each broken into lines that fit. Returns the bottom."""
    room = sheet.width - 2 * MARGIN
    for note in notes:
        lines = [""]
        for word in note.split(" "):
            if lines[-1] and text_width(f"{lines[-1]} {word}", 7) > room:
                lines.append(word)
            else:
                lines[-1] = f"{lines[-1]} {word}".lstrip()
        for line in lines:
            y += 10
            sheet.text(MARGIN, y - 3, line, size=7, colour=colour)
    return y
