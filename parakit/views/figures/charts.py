"""Bytes by rank, and traffic between ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, to_rgba_array

from parakit.geometry.mesh import Ints
from parakit.geometry.text import format_bytes
from parakit.views.figures.sheet import MARGIN, Area, Sheet, text_width
from parakit.views.palette import HEAT, INK, MUTED, PANEL, PAPER, RULE, rank_colour

_MOST_BARS = 32
_SIZE = 6.5
_PALE = 0.35


def round_steps(largest: float) -> list[float]:
    """Two to five round values, from 0 up to `largest` at most."""
    unit = 10 ** math.floor(math.log10(largest / 2))
    step = next(unit * factor for factor in (1, 2, 5, 10) if largest / (unit * factor) < 5)
    return [step * count for count in range(int(largest / step) + 1)]


def shades(colours: Sequence[str]) -> list[tuple[float, ...]]:
    """The colours, from full to pale."""
    return list(map(tuple, to_rgba_array(colours, np.linspace(1, _PALE, len(colours))))) if colours else []


def draw_key(
    sheet: Sheet, left: float, y: float, entries: Mapping[str, object], *, hatch: str | None = None
) -> float:
    """Named colours, in as many lines as they need. Returns the height of the last line on the page."""
    x = left
    for name, colour in entries.items():
        if x + 10 + text_width(name, 7) > sheet.width - MARGIN and x > left:
            x, y = left, y + 12
        sheet.rectangles([(x, y - 3.5, 7, 7)], [colour], edge=PAPER, linewidths=0, hatch=hatch)
        x += sheet.text(x + 10, y, name, size=7, colour=MUTED) + 20
    return y


def draw_rank_bars(
    sheet: Sheet, area: Area, series: Mapping[str, Ints], note: str, *, stacked: bool = False
) -> None:
    """A bar for each rank and series. Where ranks are many, a bar stands for the busiest of several."""
    values = np.stack(list(series.values()))
    count, world_size = values.shape
    per_bar = 1 << (-(-world_size // _MOST_BARS) - 1).bit_length()
    firsts = np.arange(0, world_size, per_bar)
    totals = values.sum(axis=0) if stacked else values[-1]
    values = values[:, [first + totals[first : first + per_bar].argmax() for first in firsts]]
    tops = values.cumsum(axis=0) if stacked else values
    title = "Bytes by rank" if count > 1 else f"Bytes {next(iter(series))} by rank"
    sheet.heading(area.left, area.top + 5, title, note, area.width)
    alphas = np.linspace(1, _PALE, count)[:: 1 if stacked else -1]
    if count > 1:
        key = to_rgba_array([MUTED if per_bar == 1 else HEAT[1]] * count, alphas)
        draw_key(sheet, area.left, area.top + 19, dict(zip(series, key, strict=True)))
    head = 40 if count > 1 else 26
    plot = Area(area.left + 36, area.top + head, area.width - 36, area.height - head - 24)
    scale = plot.height / max(tops.max(), 2)
    for step in round_steps(max(tops.max(), 2)):
        y = plot.bottom - step * scale
        sheet.lines([(plot.left, y, plot.right, y)], PANEL if step else RULE)
        sheet.text(plot.left - 4, y, format_bytes(step), size=_SIZE, colour=MUTED, align="right")

    slot = plot.width / len(firsts)
    centres = plot.left + (np.arange(len(firsts)) + 0.5) * slot
    abreast = 1 if stacked else count
    width = min(slot * 0.84 / abreast, 38)
    colours = [rank_colour(rank) if per_bar == 1 else HEAT[1] for rank in firsts.tolist()]
    for place in range(count):
        lefts = centres + (place % abreast - abreast / 2) * width
        bars = [lefts, plot.bottom - tops[place] * scale, np.full(len(lefts), width), values[place] * scale]
        sheet.rectangles(np.stack(bars, axis=1), to_rgba_array(colours, alphas[place]))
        texts = list(map(format_bytes, tops[place]))
        room = slot if abreast == 1 else width
        if (place == count - 1 or not stacked) and max(text_width(text, 6) for text in texts) < room - 1:
            for left, top, text in zip(lefts, bars[1], texts, strict=True):
                sheet.text(left + width / 2, top - 5, text, size=6, align="center")
    title = "rank" if per_bar == 1 else f"rank (each bar is the busiest of {per_bar:,})"
    _rank_axis(sheet, plot, firsts.tolist(), title)


def draw_traffic(sheet: Sheet, area: Area, matrix: Ints, bins: Sequence[range]) -> None:
    """Bytes from each saving rank, down, to each loading rank, across."""
    note = f"bytes needed, up to {format_bytes(matrix.max())}"
    sheet.heading(area.left, area.top + 5, "Traffic", note, area.width)
    gutter = text_width(str(bins[0][-1]), _SIZE) + 16
    plot = Area(area.left + gutter, area.top + 18, area.width - gutter, area.height - 42)
    height, width = plot.height / matrix.shape[0], plot.width / matrix.shape[1]
    rows, columns = np.nonzero(matrix)
    shares = matrix[rows, columns] / max(matrix.max(), 1)
    cells = [
        Area(plot.left + c * width, plot.top + r * height, width, height)
        for r, c in zip(rows, columns, strict=True)
    ]
    sheet.rectangles([plot], PAPER, edge=RULE, linewidths=0.6)
    heat = LinearSegmentedColormap.from_list("heat", HEAT)(shares)
    sheet.rectangles(cells, heat, edge=PAPER, linewidths=min(min(width, height) / 14, 1))
    size = min(_SIZE, (width - 5) / text_width("99.9 MB", 1))
    if height > 9 and size >= 5:
        for cell, value, share in zip(cells, matrix[rows, columns], shares, strict=True):
            colour = PAPER if share > 0.55 else INK
            sheet.text(*cell.centre, format_bytes(value), size=size, colour=colour, align="center")
    for row in range(0, len(bins[0]), stride(height, _SIZE + 3)):
        sheet.text(
            plot.left - 4,
            plot.top + (row + 0.5) * height,
            str(bins[0][row]),
            size=_SIZE,
            colour=MUTED,
            align="right",
        )
    _rank_axis(sheet, plot, bins[1], "loading rank")
    sheet.text(
        area.left + 3, plot.centre[1], "saving rank", size=7, colour=MUTED, align="center", upright=True
    )


def stride(pitch: float, extent: float) -> int:
    """The power of two of labels to step by, so that those of this extent stay apart."""
    return 1 << (math.ceil(extent / pitch) - 1).bit_length()


def _rank_axis(sheet: Sheet, plot: Area, ranks: Sequence[int], title: str) -> None:
    pitch = plot.width / len(ranks)
    for place in range(0, len(ranks), stride(pitch, text_width(str(ranks[-1]), _SIZE) + 5)):
        x = plot.left + (place + 0.5) * pitch
        sheet.text(x, plot.bottom + 8, str(ranks[place]), size=_SIZE, colour=MUTED, align="center")
    sheet.text(plot.centre[0], plot.bottom + 20, title, size=7, colour=MUTED, align="center")
