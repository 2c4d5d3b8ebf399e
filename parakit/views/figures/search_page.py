"""A search: memory against speed, the leading plans, and the memory of one of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from parakit.geometry.text import format_bytes
from parakit.planning.step_time import format_seconds
from parakit.views import searches, text
from parakit.views.figures.charts import draw_key, round_steps
from parakit.views.figures.pages import GAP, WIDTH, draw_title
from parakit.views.figures.picture import Picture
from parakit.views.figures.sheet import MARGIN, Area, Sheet
from parakit.views.figures.step_charts import draw_notes
from parakit.views.figures.step_page import draw_memory
from parakit.views.palette import ACCENT, ALERT, INK, MUTED, PANEL, PAPER, RULE
from parakit.views.scene import name_mesh
from parakit.views.steps import name_limit

if TYPE_CHECKING:
    from parakit.sharding.search.result import Candidate, SearchResult

_HEIGHT, _LIST_WIDTH, _LISTED, _ROW = 212, 200, 8, 24
_SIZE, _GRAIN = 6.5, 4
# Memory gets a log scale once the largest peak and the limit differ by this factor.
_LINEAR_UP_TO = 4
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_CIRCLE = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)


def search_page(found: SearchResult, chosen: int = 0, *, still: str | None = None) -> Picture:
    """`chosen` is the place of a candidate. Drawing starts no dry run, so only an exact one has a curve."""
    sheet, room = Sheet(WIDTH), WIDTH - 2 * MARGIN
    y = draw_title(sheet, searches.TITLE, searches.name_machines(found), searches.facts_of(found))
    if advice := searches.advice_of(found):
        y = draw_notes(sheet, y - 4, advice, ALERT) + 8
    plot = Area(MARGIN, y, room - _LIST_WIDTH - GAP, _HEIGHT)
    _draw_scatter(sheet, plot, found, chosen)
    _draw_list(sheet, Area(plot.right + GAP, y, _LIST_WIDTH, _HEIGHT), found, chosen)
    y, lines = plot.bottom + 6, repr(found).splitlines()
    if found.candidates:
        candidate = searches.as_known(found, chosen)
        sheet.lines([(MARGIN, y, WIDTH - MARGIN, y)])
        sheet.heading(MARGIN, y + 13, searches.name_candidate(candidate), candidate.verdict, room, size=10)
        y = draw_notes(sheet, y + 21, [candidate.reason] * bool(candidate.reason))
        if candidate.exact and (run := candidate.run) is not None:
            y = draw_memory(sheet, y + 4, run, run.fullest)
        lines += [f"Selected: {candidate}"] * bool(chosen)
    return sheet.finish(draw_notes(sheet, y + 4, [still] if still else []), text.join(lines))


def _draw_list(sheet: Sheet, area: Area, found: SearchResult, chosen: int) -> None:
    sheet.heading(area.left, area.top + 5, "The first plans", "", area.width)
    numbers = list(range(min(_LISTED, len(found.candidates))))
    numbers[-1:] = numbers[-1:] if chosen < _LISTED else [chosen]
    for place, number in enumerate(numbers):
        candidate, y = searches.as_known(found, number), area.top + 16 + place * _ROW
        if number == chosen:
            sheet.rectangles([(area.left - 4, y, area.width + 8, _ROW - 1)], PANEL)
        used = sheet.text(area.left, y + 7, str(number), size=_SIZE, colour=MUTED)
        left, colour = area.left + max(used + 4, 10), INK if candidate.fits else ALERT
        room = area.right - left - 46
        sheet.text(left, y + 7, name_mesh(candidate.mesh), size=7, bold=number == chosen, room=room)
        sheet.text(left, y + 16.5, candidate.label, size=_SIZE, colour=MUTED, room=room)
        for line, figure in enumerate(_figures(candidate)):
            sheet.text(area.right, y + 7 + line * 9.5, figure, size=_SIZE, colour=colour, align="right")


def _figures(candidate: Candidate) -> list[str]:
    if candidate.step_seconds is None or candidate.peak_bytes is None:
        return [candidate.verdict]
    least = "" if candidate.exact else "≥ "
    return [least + format_seconds(candidate.step_seconds), least + format_bytes(candidate.peak_bytes)]


def _draw_scatter(sheet: Sheet, area: Area, found: SearchResult, chosen: int) -> None:
    rows = [
        (number, found.tokens / each.step_seconds, each.peak_bytes, each.fits, each.exact)
        for number, each in enumerate(searches.all_as_known(found))
        if each.step_seconds and each.peak_bytes is not None
    ]
    numbers, speeds, peaks, fits, exact = np.array(rows, dtype=float).reshape(-1, 5).T
    limit, plot = (
        found.hardware.usable_memory,
        Area(area.left + 48, area.top + 30, area.width - 56, area.height - 56),
    )
    sheet.heading(area.left, area.top + 5, "Memory against speed", "", area.width)
    right = area.left + 48
    draw_key(sheet, right, area.top + 19, {"fits": ACCENT, "does not fit": ALERT})
    if not exact.all():
        sheet.text(
            area.right, area.top + 19, "○ a bound, with no dry run", size=7, colour=MUTED, align="right"
        )
    title, share, ticks = _memory_scale(peaks, limit)
    line = plot.bottom - float(share(np.array(limit))) * plot.height
    sheet.rectangles([plot._replace(height=line - plot.top)], ALERT, alpha=0.05)
    for tick, y in zip(ticks, plot.bottom - share(np.array(ticks)) * plot.height, strict=True):
        sheet.lines([(plot.left, y, plot.right, y)], RULE, 0.3)
        sheet.text(plot.left - 4, y, format_bytes(tick), size=_SIZE, colour=MUTED, align="right")
    fastest = speeds.max(initial=0) * 1.06 or 1
    sheet.lines([(plot.left, plot.bottom, plot.right, plot.bottom)])
    for step in round_steps(fastest):
        x = plot.left + step / fastest * plot.width
        sheet.lines([(x, plot.bottom, x, plot.bottom + 3)])
        sheet.text(x, plot.bottom + 9, _name_rate(step), size=_SIZE, colour=MUTED, align="center")
    sheet.text(plot.centre[0], plot.bottom + 21, "tokens a second", size=7, colour=MUTED, align="center")
    sheet.text(area.left + 3, plot.centre[1], title, size=7, colour=MUTED, align="center", upright=True)
    sheet.lines([(plot.left, line, plot.right, line)], ALERT, 0.9)
    name_at = line - 6 if line - plot.top > 11 else line + 7
    sheet.text(plot.left + 3, name_at, name_limit(found.hardware), size=7, colour=ALERT)

    centres = np.stack(
        [plot.left + speeds / fastest * plot.width, plot.bottom - share(peaks) * plot.height], axis=1
    )
    colours = np.where(fits > 0, np.where(exact > 0, ACCENT, MUTED), ALERT)
    # Of the bounds that would cover each other, one is drawn.
    bounds = np.flatnonzero(exact == 0)
    bounds = bounds[np.unique(np.round(centres[bounds] / _GRAIN), axis=0, return_index=True)[1]]
    sheet.polygons(
        centres[bounds, None] + _CIRCLE * 1.6, "none", edge=colours[bounds], linewidths=0.5, alpha=0.55
    )
    ran = np.flatnonzero(exact)[::-1]
    sheet.polygons(centres[ran, None] + _CIRCLE * 2.9, colours[ran], edge=PAPER, linewidths=0.4)
    sheet.polygons(centres[numbers == chosen, None] + _CIRCLE * 5.2, "none", edge=INK, linewidths=0.9)


def _memory_scale(
    peaks: np.ndarray, limit: int
) -> tuple[str, Callable[[np.ndarray], np.ndarray], list[float]]:
    """The axis's title, the share of its height at which bytes lie, and its ticks. The limit is in view."""
    largest = peaks.max(initial=1)
    least, most = max(peaks.min(initial=limit or largest), 1), max(largest, limit)
    if most < limit * _LINEAR_UP_TO and largest > limit / _LINEAR_UP_TO:
        return "peak memory of a rank", lambda sizes: sizes / (most * 1.1), round_steps(most * 1.1)
    margin = max(math.log10(most / least) * 0.08, 0.16)
    low, high = math.log10(least) - margin, math.log10(most) + margin
    factors = (1, 2, 5) if high - low < 3.5 else (1,)
    ticks = [factor * 10.0**power for power in range(math.floor(low), math.ceil(high)) for factor in factors]

    def share(sizes: np.ndarray) -> np.ndarray:
        return (np.log10(np.maximum(sizes, 10**low)) - low) / (high - low)

    return "peak memory of a rank (log)", share, [tick for tick in ticks if low <= math.log10(tick) <= high]


def _name_rate(value: float) -> str:
    unit, scale = ("M", 1e6) if value >= 1e6 else ("k", 1e3) if value >= 1e3 else ("", 1)
    return f"{value / scale:g}{unit}"
