"""A tensor's boxes, and the overlaps of two sets of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.colors import to_rgba_array

from parakit.geometry.box_array import BoxArray
from parakit.geometry.mesh import Ints
from parakit.geometry.text import format_bytes
from parakit.views.figures.plane import Plane
from parakit.views.figures.sheet import Area, Sheet, spaced, text_width
from parakit.views.palette import INK, MUTED, PANEL, PAPER, RULE, rank_colour
from parakit.views.scene import Scene, Side, name_ranks, name_shape

_TICK_SIZE = 6.5
_MOST_CARDS = 4
_FINEST_GRID = 8


def gutter_for(plane: Plane) -> float:
    """The room that the row numbers need."""
    return text_width(f"{plane.shape[plane.dims[0]]:,}", _TICK_SIZE) + 7 if plane.dims else 0


def draw_side(sheet: Sheet, area: Area, side: Side, plane: Plane, lit: BoxArray | None) -> None:
    """Draws the boxes in their ranks' colours. With `lit`, those parts are ringed and the rest faded."""
    if not side.spec.numel:
        sheet.rectangles([area], PAPER, edge=MUTED, linewidths=0.8, linestyles="--")
        sheet.text(*area.centre, "no elements", colour=MUTED, align="center")
        return
    shards, shown = side.shards, plane.visible(side.shards.boxes)
    places = plane.place(shards.boxes.take(shown), area)
    colours: list[str] = []
    cards, fronts = [], []
    for index, place in zip(shown.tolist(), places, strict=True):
        # Replicas lie behind each other like a deck of cards.
        holders = shards.holders(index)[:_MOST_CARDS]
        step = min(4, min(place[2:]) / 12)
        size = place[2:] - step * (len(holders) - 1)
        cards += [(*(place[:2] + step * depth), *size) for depth in reversed(range(len(holders)))]
        colours += map(rank_colour, holders[::-1].tolist())
        fronts.append(Area(*cards[-1]))
    sheet.rectangles([area], PANEL)
    sheet.rectangles(cards, colours, edge=PAPER, linewidths=1)
    if side.is_partial:
        sheet.rectangles(fronts, "none", edge=PAPER, hatch="///", linewidths=0, alpha=0.55)
    _element_grid(sheet, area, plane)
    if lit is not None:
        _light_up(sheet, area, plane, lit)
    for index, front in zip(shown.tolist(), fronts, strict=True):
        names = _names(shards.holders(index), "Σ " * side.is_partial)
        for place, sizes in _labelled_parts(
            shards.boxes.take(slice(index, index + 1)), front, lit, plane, area
        ):
            _label(sheet, place, names, name_shape(sizes))
    _ticks(sheet, area, plane, shards.boxes.take(shown))


def draw_overlaps(sheet: Sheet, area: Area, scene: Scene, plane: Plane, lit: BoxArray | None) -> None:
    """Draws each shard as a frame in its rank's colour, filled with its pieces in their writers' colours."""
    transfer, (saved, target) = scene.transfer, scene.sides
    assert transfer is not None
    shown = plane.visible(transfer.pieces)
    shards = transfer.shard_of[shown]
    outer = plane.place(target.shards.boxes.take(shards), area)
    margins = np.minimum(outer[:, 2:].min(axis=1, keepdims=True) / 7, 4)
    places, shrink = plane.place(transfer.pieces.take(shown), area), 1 - 2 * margins / outer[:, 2:]
    places[:, :2] = outer[:, :2] + margins + (places[:, :2] - outer[:, :2]) * shrink
    places[:, 2:] *= shrink
    writers = saved.shards.ranks[transfer.chunk_of[shown]].tolist()
    readers = [target.shards.holders(shard) for shard in shards]
    sheet.rectangles(outer, [rank_colour(int(ranks[0])) for ranks in readers], edge=PAPER, linewidths=1)
    sheet.rectangles(places, list(map(rank_colour, writers)), edge=PAPER, linewidths=1)
    if lit is not None:
        _light_up(sheet, area, plane, lit)
    for piece, place, writer, ranks in zip(shown, places, writers, readers, strict=True):
        names = [f"{writer}{arrow}{name}" for name in _names(ranks, "")[1:] for arrow in (" → ", "→")]
        _label(sheet, Area(*place), names, format_bytes(transfer.bytes_needed[piece]))
    _ticks(sheet, area, plane, transfer.pieces.take(shown))


def _labelled_parts(
    box: BoxArray, front: Area, lit: BoxArray | None, plane: Plane, area: Area
) -> list[tuple[Area, Sequence[int]]]:
    """The places of one box's labels, and the sizes to write there. No label lies across a lit edge."""
    whole = box[0].sizes
    if lit is None:
        return [(front, whole)]
    starts, ends = np.maximum(lit.offsets, box.offsets), np.minimum(lit.ends, box.ends)
    met = (ends > starts).all(axis=1)
    parts = BoxArray(starts[met], (ends - starts)[met])
    parts = parts.take(plane.visible(parts))
    if not len(parts) or parts[0].sizes == whole:
        return [(front, whole)]
    places = [Area(*place) for place in plane.place(parts, area)]
    left, top = min(place.left for place in places), min(place.top for place in places)
    right, bottom = max(place.right for place in places), max(place.bottom for place in places)
    beside = [
        front._replace(height=top - front.top),
        front._replace(top=bottom, height=front.bottom - bottom),
        front._replace(width=left - front.left),
        front._replace(left=right, width=front.right - right),
    ]
    rest = max(beside, key=lambda place: place.width * place.height)
    return [*((place, parts[at].sizes) for at, place in enumerate(places)), (rest, whole)]


def _names(ranks: Ints, prefix: str) -> list[str]:
    """Ways to name the ranks, from the longest."""
    listed = name_ranks(ranks)
    names = (
        [listed, listed.partition(" ")[2]]
        if listed.startswith("rank")
        else [f"rank {ranks[0]} and {len(ranks) - 1:,} more"]
    )
    if len(ranks) > 1:
        names.append(f"{ranks[0]} +{len(ranks) - 1}")
    return [prefix + name for name in names]


def _label(sheet: Sheet, area: Area, names: Sequence[str], note: str) -> None:
    (x, y), room = area.centre, area.width - 3
    choices = ((name, size) for size in (8, 6.5, 5.5) for name in names if size + 2 <= area.height)
    for name, size in choices:
        if text_width(name, size, True) <= room:
            two_lines = area.height >= 25 and text_width(note, 6.5) <= room
            sheet.text(x, y - 5 * two_lines, name, size=size, bold=True, align="center")
            if two_lines:
                sheet.text(x, y + 5.5, note, size=6.5, align="center")
            return


def _light_up(sheet: Sheet, area: Area, plane: Plane, lit: BoxArray) -> None:
    places = plane.place(lit.take(plane.visible(lit)), area)
    xs = np.unique([area.left, area.right, *places[:, 0], *(places[:, 0] + places[:, 2])])
    ys = np.unique([area.top, area.bottom, *places[:, 1], *(places[:, 1] + places[:, 3])])
    cells = [
        Area(x, y, w, h)
        for x, w in zip(xs, np.diff(xs), strict=False)
        for y, h in zip(ys, np.diff(ys), strict=False)
    ]
    corners, ends = places[:, :2], places[:, :2] + places[:, 2:]
    dark = [cell for cell in cells if not ((corners < cell.centre) & (ends > cell.centre)).all(axis=1).any()]
    sheet.rectangles(dark, to_rgba_array(PAPER, 0.68))
    sheet.rectangles(places, "none", edge=INK, linewidths=1)


def _element_grid(sheet: Sheet, area: Area, plane: Plane) -> None:
    counts = [plane.window.sizes[dim] for dim in plane.dims] + [1, 1]
    if min(area.height / counts[0], area.width / counts[1]) >= _FINEST_GRID:
        ys = np.linspace(area.top, area.bottom, counts[0] + 1)[1:-1]
        xs = np.linspace(area.left, area.right, counts[1] + 1)[1:-1]
        ends = [(area.left, y, area.right, y) for y in ys] + [(x, area.top, x, area.bottom) for x in xs]
        sheet.lines(ends, to_rgba_array(PAPER, 0.3), 0.5)


def _ticks(sheet: Sheet, area: Area, plane: Plane, boxes: BoxArray) -> None:
    write = partial(sheet.text, size=_TICK_SIZE, colour=MUTED)
    for dim, down in zip(plane.dims, (True, False), strict=False):
        start, size = plane.window.offsets[dim], plane.window.sizes[dim]
        edges = np.unique(np.clip([*boxes.offsets[:, dim], start, start + size], start, start + size))
        texts = [f"{edge:,}" for edge in edges]
        if down:
            ys = area.top + (edges - start) / size * area.height
            kept = spaced(ys.tolist(), [_TICK_SIZE + 2.5] * len(ys))
            sheet.lines(((area.left - 3, ys[i], area.left, ys[i]) for i in kept), RULE)
            for i in kept:
                write(area.left - 5, ys[i], texts[i], align="right")
        else:
            xs = area.left + (edges - start) / size * area.width
            widths = np.array([text_width(text, _TICK_SIZE) for text in texts])
            centres = np.clip(xs, area.left + widths / 2, area.right - widths / 2)
            kept = spaced(centres.tolist(), (widths + 6).tolist())
            sheet.lines(((xs[i], area.bottom, xs[i], area.bottom + 3) for i in kept), RULE)
            for i in kept:
                write(centres[i], area.bottom + 9, texts[i], align="center")
