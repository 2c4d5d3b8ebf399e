"""A dry run: what each rank holds, in which modules, and what it sends."""

from __future__ import annotations

from collections.abc import Sequence

from parakit.geometry.text import format_bytes
from parakit.planning.dry_run import DryRun
from parakit.views import text
from parakit.views.figures.charts import draw_key, draw_rank_bars, shades
from parakit.views.figures.pages import GAP, WIDTH, draw_title
from parakit.views.figures.picture import Picture
from parakit.views.figures.sheet import MARGIN, Area, Sheet, text_width
from parakit.views.palette import HEAT, MUTED
from parakit.views.scene import name_mesh

_MOST_ROWS, _ROW = 12, 14


def dry_run_page(run: DryRun) -> Picture:
    sheet, room = Sheet(WIDTH), WIDTH - 2 * MARGIN
    held = {kind: sizes for kind in run.KINDS if (sizes := run.bytes_per_rank(kind)).any()}
    facts = [(format_bytes(run.bytes_per_rank().max()), "held on the fullest rank")]
    facts.append((format_bytes(sum(run.bytes_per_axis().values())), "of collectives a step"))
    y = draw_title(sheet, "Dry run", f"{name_mesh(run.mesh)}, with {run.optimizer}", facts)
    if held:
        draw_rank_bars(sheet, Area(MARGIN, y, room, 150), held, "", stacked=True)
        y += 164

    modules = run.to_frame(by="module").sort_values("total", ascending=False, kind="stable")[list(held)]
    rows = [(name or "(the root)", sizes) for name, *sizes in modules.itertuples()]
    left = Area(MARGIN, y, room * 0.58, 0)
    sheet.heading(left.left, y + 5, "Bytes by module", "on the fullest rank", left.width)
    colours = shades([HEAT[1]] * len(held))
    draw_key(sheet, left.left, y + 19, dict(zip(held, colours, strict=True)))
    bottom = _draw_rows(sheet, left._replace(top=y + 28), rows, colours)

    right = Area(left.right + GAP, y, room - left.width - GAP, 0)
    sheet.heading(right.left, y + 5, "Collectives by axis", "for one rank and step", right.width)
    sent: dict[str, int] = {}
    for row in run.traffic:
        label = f"{row.axis}: {row.operation}"
        sent[label] = sent.get(label, 0) + row.bytes
    rows = [(label, [size]) for label, size in sorted(sent.items())]
    bottom = max(bottom, _draw_rows(sheet, right._replace(top=y + 28), rows, [HEAT[1]]))
    sheet.text(MARGIN, bottom + 12, run.note, size=7.5, colour=MUTED)
    return sheet.finish(bottom + 14, text.join(repr(run).splitlines()))


def _draw_rows(
    sheet: Sheet, area: Area, rows: Sequence[tuple[str, Sequence[int]]], colours: Sequence[object]
) -> float:
    """A name and a stacked bar for each row; the last stands for all that do not fit. Returns the bottom."""
    if len(rows) > _MOST_ROWS:
        rest = [sizes for _, sizes in rows[_MOST_ROWS - 1 :]]
        rows = [*rows[: _MOST_ROWS - 1], (f"{len(rest):,} others", list(map(sum, zip(*rest, strict=True))))]
    if not rows:
        sheet.text(area.left, area.top + _ROW / 2, "none", size=7, colour=MUTED)
        return area.top + _ROW
    names = min(max(text_width(name, 7) for name, _ in rows) + 1, area.width * 0.5)
    scale = (area.width - names - 48) / max(1, *(sum(sizes) for _, sizes in rows))
    for place, (name, sizes) in enumerate(rows):
        x, y = area.left + names + 6, area.top + (place + 0.5) * _ROW
        sheet.text(area.left, y, name, size=7, room=names)
        bars = [(x + sum(sizes[:part]) * scale, y - 4.5, size * scale, 9) for part, size in enumerate(sizes)]
        sheet.rectangles(bars, colours)
        sheet.text(x + sum(sizes) * scale + 4, y, format_bytes(sum(sizes)), size=6.5, colour=MUTED)
    return area.top + len(rows) * _ROW
