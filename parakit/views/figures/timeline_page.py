"""A cell's collectives in time: who waited, for how long, and for what."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from parakit.geometry.text import format_bytes, format_count
from parakit.views import text
from parakit.views.figures.charts import draw_key, round_steps
from parakit.views.figures.pages import WIDTH, draw_title
from parakit.views.figures.picture import Picture
from parakit.views.figures.sheet import MARGIN, Area, Sheet, text_width
from parakit.views.palette import ALERT, MUTED, OPERATION_COLOURS, PANEL, PAPER, RULE, rank_colour

if TYPE_CHECKING:
    from parakit.cluster.protocol.record import CollectiveEvent, CollectiveRecord

_THINNEST = 0.8
_HATCH = "//////"


def timeline_page(record: CollectiveRecord) -> Picture:
    sheet, events = Sheet(WIDTH), record.events
    facts = [(f"{len(events):,}", "calls"), (format_bytes(sum(event.bytes for event in events)), "passed in")]
    facts += [(f"{record.dropped:,}", "earlier calls not kept")] * bool(record.dropped)
    y = draw_title(sheet, "Collectives", format_count(record.world_size, "rank"), facts)
    if not events:
        sheet.text(MARGIN, y + 6, "The cell ran no collective.", colour=MUTED)
        return sheet.finish(y + 10, repr(record))

    kinds = [kind for kind, _ in Counter(map(_kind, events)).most_common()]
    named = sorted(kinds[: len(OPERATION_COLOURS) - (len(kinds) > len(OPERATION_COLOURS))])
    key = dict(zip(named + ["others"] * (len(named) < len(kinds)), OPERATION_COLOURS, strict=False))
    y = draw_key(sheet, MARGIN, y + 4, key)
    states = {"waiting for the last rank": RULE} | (
        {"never ran": ALERT} if not all(e.completed for e in events) else {}
    )
    y = draw_key(sheet, MARGIN, y + 13, states, hatch=_HATCH)

    row = float(np.clip(320 / record.world_size, 1.5, 24))
    gutter = text_width(f"rank {record.world_size}", 7.5) + 16
    plot = Area(MARGIN + gutter, y + 22, WIDTH - 2 * MARGIN - gutter - 48, row * record.world_size)
    ranks, starts, waits, transfers = np.array([(e.rank, e.start, e.wait, e.transfer) for e in events]).T
    first, span = starts.min(), max((starts + waits + transfers).max() - starts.min(), 1e-6)
    _draw_axes(sheet, plot, span, np.bincount(ranks.astype(int), waits, record.world_size))

    def bars(start: np.ndarray, length: np.ndarray) -> np.ndarray:
        lefts, widths = plot.left + (start - first) / span * plot.width, length / span * plot.width
        tops, heights = plot.top + (ranks + 0.16) * row, np.full(len(ranks), row * 0.68)
        return np.stack([lefts, tops, np.maximum(widths, _THINNEST), heights], axis=1)

    ran = np.array([event.completed for event in events])
    colours = np.array([key.get(_kind(event), OPERATION_COLOURS[-1]) for event in events])
    sheet.rectangles(bars(starts, waits), np.where(ran, RULE, ALERT), edge=PAPER, linewidths=0, hatch=_HATCH)
    solid = bars(starts + waits, transfers)[ran]
    sheet.rectangles(solid, colours[ran])
    for bar, event in zip(solid, (event for event in events if event.completed), strict=True):
        if row >= 12 and bar[2] > text_width(event.operation, 6) + 4:
            sheet.text(*Area(*bar).centre, event.operation, size=6, colour=PAPER, align="center")
    return sheet.finish(plot.bottom + 24, text.join(repr(record).splitlines()))


def _kind(event: CollectiveEvent) -> str:
    return f"{event.operation} on {event.axis}"


def _name_seconds(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.0009995 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):,g} {unit}" if seconds else "0"


def _draw_axes(sheet: Sheet, plot: Area, span: float, waited: np.ndarray) -> None:
    row = plot.height / len(waited)
    tops = plot.top + np.arange(len(waited)) * row
    sheet.rectangles(
        [(plot.left, top + row * 0.06, plot.width, row * 0.88) for top in tops], PANEL, alpha=0.6
    )
    chips = [(plot.left - 10, top + row * 0.16, 5, row * 0.68) for top in tops]
    sheet.rectangles(chips, list(map(rank_colour, range(len(waited)))))
    sheet.text(plot.right + 48, plot.top - 7, "waited", size=7, colour=MUTED, align="right")
    for rank in range(0, len(waited), int(np.ceil(10 / row))):
        y = tops[rank] + row / 2
        sheet.text(MARGIN, y, f"rank {rank}", size=7.5)
        sheet.text(plot.right + 48, y, _name_seconds(waited[rank]), size=7, align="right")
    for step in round_steps(span):
        x = plot.left + step / span * plot.width
        sheet.lines([(x, plot.bottom, x, plot.bottom + 3)])
        sheet.text(x, plot.bottom + 9, _name_seconds(step), size=6.5, colour=MUTED, align="center")
    sheet.text(
        plot.centre[0], plot.bottom + 21, "time since the first call", size=7, colour=MUTED, align="center"
    )
