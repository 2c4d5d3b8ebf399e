"""Tokens by expert and rank: who sends how many to which expert, and who computes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.colors import LinearSegmentedColormap

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints
from parakit.geometry.text import format_count
from parakit.views import text
from parakit.views.figures.charts import stride
from parakit.views.figures.pages import GAP, WIDTH, draw_title
from parakit.views.figures.picture import Picture
from parakit.views.figures.sheet import MARGIN, Area, Sheet, text_width
from parakit.views.palette import HEAT, INK, MANY_RANKS, MUTED, PANEL, PAPER, rank_colour
from parakit.views.scene import name_mesh, name_ranks

if TYPE_CHECKING:
    from parakit.sharding.parallel.expert.load import ExpertLoad

_SIZE, _SIDE, _BARS = 6.5, 140, 44
_MOST_ROWS = 32


def experts_page(load: ExpertLoad, layer: str | int | None) -> Picture:
    name = _find_layer(load, layer)
    order = np.argsort(load.mesh.ranks)
    ranks, sent, computed = (
        np.array(load.mesh.ranks)[order],
        load.counts[name][order],
        load.received(name)[order],
    )
    totals, sheet = sent.sum(axis=0), Sheet(WIDTH)
    facts = [(f"{totals.sum():,}", "tokens routed"), (f"{len(totals):,}", "experts")]
    facts += [(f"{_skew(totals):.2f}×", "the mean on the busiest expert")]
    facts += [(f"{(totals == 0).sum():,}", "got none")] * (not totals.all())
    y = draw_title(sheet, "Experts", f"{name}, on {name_mesh(load.mesh)}", facts)

    per_row = 1 << (-(-len(ranks) // _MOST_ROWS) - 1).bit_length()
    firsts = np.arange(0, len(ranks), per_row)
    labels = [f"rank {first}" if per_row == 1 else f"{first}+" for first in ranks[firsts]]
    gutter = max(text_width(label, _SIZE) for label in [*labels, "held by"]) + 8
    area = Area(MARGIN + gutter, y + 22, WIDTH - 2 * MARGIN - gutter - _SIDE - GAP, _BARS)
    note = f"a row sums {per_row:,} ranks" if per_row > 1 else ""
    sheet.heading(MARGIN, y + 5, "Tokens that each rank sends to each expert", note, area.right - MARGIN)
    _draw_totals(sheet, area, totals, load.owners[name])
    grid = Area(
        area.left, area.bottom + 16, area.width, float(np.clip(220 / len(firsts), 7, 22)) * len(firsts)
    )
    _draw_heat(sheet, grid, np.add.reduceat(sent, firsts), labels)

    side = grid._replace(left=grid.right + GAP, width=_SIDE)
    sheet.heading(side.left, side.top - 19, "Tokens computed", "", _SIDE)
    sheet.text(
        side.left,
        side.top - 7,
        "by the busiest of a row" if per_row > 1 else "by each rank",
        size=7,
        colour=MUTED,
    )
    colours = [rank_colour(rank) if per_row == 1 else HEAT[1] for rank in ranks[firsts].tolist()]
    _draw_computed(sheet, side, np.maximum.reduceat(computed, firsts), colours)
    bottom = _draw_layers(sheet, grid.bottom + 32, load) if len(load.counts) > 1 else grid.bottom + 22
    return sheet.finish(bottom, text.join(_lines(load, name, ranks, computed)))


def _find_layer(load: ExpertLoad, layer: str | int | None) -> str:
    """By its name, a dotted part of it, or its place. With None, the most uneven one."""
    names = list(load.counts)
    if not names:
        raise ShardingError("There is nothing to draw: this model has no experts that a plan splits.")
    if layer is None:
        return max(names, key=lambda name: _skew(load.counts[name].sum(axis=0)))
    if isinstance(layer, int) and -len(names) <= layer < len(names):
        return names[layer]
    matching = [name for name in names if name == layer] or [n for n in names if f".{layer}." in f".{n}."]
    if len(matching) != 1 or not isinstance(layer, str):
        raise ShardingError(
            f"layer={layer!r} does not pick one of the {format_count(len(names), 'layer')} of experts. "
            f"Give its name, such as {names[0]!r}, or its place from 0 to {len(names) - 1}."
        )
    return matching[0]


def _skew(totals: Ints) -> float:
    return float(totals.max() / totals.mean()) if totals.any() else 1.0


def _lines(load: ExpertLoad, name: str, ranks: Ints, computed: Ints) -> Iterator[str]:
    totals = load.counts[name].sum(axis=0)
    yield f"Experts of {name}, on {name_mesh(load.mesh)}: {format_count(int(totals.sum()), 'token')} routed"
    experts = (
        f"expert {expert} on {name_ranks(np.array(owners))}: {totals[expert]:,}"
        for expert, owners in enumerate(load.owners[name])
    )
    yield from text.listing(experts, len(totals))
    yield "Tokens computed:"
    yield from text.listing(map("rank {}: {:,}".format, ranks, computed), len(ranks))


def _draw_totals(sheet: Sheet, area: Area, totals: Ints, owners: Sequence[Sequence[int]]) -> None:
    """A bar for each expert, over a band for each run of experts that the same ranks hold."""
    width, heights = area.width / len(totals), totals / max(totals.max(), 1) * area.height
    colours = [rank_colour(ranks[0]) if ranks else MANY_RANKS for ranks in owners]
    bars = [
        Area(area.left + (at + 0.12) * width, area.bottom - h, width * 0.76, h)
        for at, h in enumerate(heights)
    ]
    sheet.rectangles(bars, colours)
    sheet.text(MARGIN, area.bottom - 5, "in all", size=_SIZE, colour=MUTED)
    if text_width(f"{totals.max():,}", 6) + 2 < width:
        for bar, total in zip(bars, totals, strict=True):
            sheet.text(bar.centre[0], bar.top - 4.5, f"{total:,}", size=6, align="center")
    starts = [at for at in range(len(owners)) if at == 0 or owners[at] != owners[at - 1]]
    sheet.text(MARGIN, area.bottom + 8, "held by", size=_SIZE, colour=MUTED)
    for start, stop in zip(starts, [*starts[1:], len(owners)], strict=True):
        band = Area(area.left + start * width, area.bottom + 3, (stop - start) * width, 10)
        sheet.rectangles([band], colours[start], edge=PAPER, linewidths=min(band.width / 14, 1))
        names = (name_ranks(np.array(owners[start])), f"{owners[start][0]}{'…' * (len(owners[start]) > 1)}")
        for label in [label for label in names if text_width(label, _SIZE) + 3 < band.width][:1]:
            sheet.text(*band.centre, label, size=_SIZE, align="center")


def _draw_heat(sheet: Sheet, area: Area, counts: Ints, labels: Sequence[str]) -> None:
    height, width = area.height / counts.shape[0], area.width / counts.shape[1]
    rows, columns = np.nonzero(counts)
    shares = counts[rows, columns] / max(counts.max(), 1)
    cells = [
        Area(area.left + c * width, area.top + r * height, width, height)
        for r, c in zip(rows, columns, strict=True)
    ]
    sheet.rectangles([area], PANEL, alpha=0.5)
    heat = LinearSegmentedColormap.from_list("heat", HEAT)(shares)
    sheet.rectangles(cells, heat, edge=PAPER, linewidths=min(width / 14, height / 14, 1))
    if height > 9 and text_width(f"{counts.max():,}", _SIZE) + 4 < width:
        for cell, count, share in zip(cells, counts[rows, columns], shares, strict=True):
            sheet.text(
                *cell.centre, f"{count:,}", size=_SIZE, colour=PAPER if share > 0.5 else INK, align="center"
            )
    for row in range(0, len(labels), stride(height, _SIZE + 2)):
        y = area.top + (row + 0.5) * height
        sheet.text(MARGIN, y, labels[row], size=_SIZE, colour=MUTED, room=area.left - MARGIN - 4)
    for column in range(0, counts.shape[1], stride(width, text_width(str(counts.shape[1]), _SIZE) + 5)):
        x = area.left + (column + 0.5) * width
        sheet.text(x, area.bottom + 7, str(column), size=_SIZE, colour=MUTED, align="center")
    sheet.text(area.centre[0], area.bottom + 18, "expert", size=7, colour=MUTED, align="center")


def _draw_computed(sheet: Sheet, area: Area, computed: Ints, colours: Sequence[str]) -> None:
    height = area.height / len(computed)
    scale = (area.width - text_width(f"{computed.max():,}", _SIZE) - 5) / max(computed.max(), 1)
    bars = [
        Area(area.left, area.top + (at + 0.14) * height, count * scale, height * 0.72)
        for at, count in enumerate(computed)
    ]
    sheet.rectangles(bars, colours)
    for row in range(0, len(bars), stride(height, _SIZE + 2)):
        sheet.text(bars[row].right + 4, bars[row].centre[1], f"{computed[row]:,}", size=_SIZE, colour=MUTED)


def _draw_layers(sheet: Sheet, y: float, load: ExpertLoad) -> float:
    """Each layer's tokens by expert. Returns the bottom."""
    totals = [counts.sum(axis=0) for counts in load.counts.values()]
    table = np.stack([np.pad(row, (0, max(map(len, totals)) - len(row))) for row in totals])
    sheet.heading(MARGIN, y + 5, "Tokens by layer and expert", "", WIDTH - 2 * MARGIN)
    gutter = min(max(text_width(name, _SIZE) for name in load.counts), 150) + 8
    height = float(np.clip(200 / len(table), 3, 14)) * len(table)
    area = Area(MARGIN + gutter, y + 15, WIDTH - 2 * MARGIN - gutter, height)
    _draw_heat(sheet, area, table, list(load.counts))
    return area.bottom + 22
