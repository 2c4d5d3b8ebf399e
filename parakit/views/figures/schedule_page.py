"""A pipeline's schedule: which rank runs which microbatch when, and the bubbles in which it waits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.colors import to_hex, to_rgb

from parakit.geometry.text import format_count
from parakit.views import text
from parakit.views.figures.pages import WIDTH, draw_title
from parakit.views.figures.picture import Picture
from parakit.views.figures.sheet import MARGIN, Sheet
from parakit.views.figures.step_charts import draw_lanes, draw_notes
from parakit.views.folding import fold
from parakit.views.palette import INK, MUTED, WORK_COLOURS
from parakit.views.scene import name_mesh
from parakit.views.steps import Bar, Timeline

if TYPE_CHECKING:
    from parakit.sharding.plan.pipeline import Stage
    from parakit.sharding.plan.schedules import Schedule, Timing
    from parakit.sharding.sharding_plan import ShardingPlan

_MOST_ROWS, _ROW, _MOST_ACTIONS = 16, 12, 24


def schedule_page(plan: ShardingPlan, stages: Sequence[Stage] = ()) -> Picture:
    """With `stages`, each takes a time in proportion to its cost. Otherwise all take the same."""
    from parakit.sharding.plan.schedules import schedule_of

    schedule, pipeline = schedule_of(plan), plan.pipeline
    assert pipeline is not None
    costs = [float(stage.cost) for stage in stages]
    is_weighed = bool(costs) and all(costs)
    forward = (
        [cost * len(costs) / sum(costs) for cost in costs] if is_weighed else [1.0] * len(schedule.positions)
    )
    timing = schedule.timed(forward, [2 * cost for cost in forward])
    names = [f"{pipeline.axis}={position}" for position in range(len(timing.spans))]

    sheet, subtitle = Sheet(WIDTH), f"{pipeline.schedule}, on {name_mesh(plan.mesh)}"
    facts = [(f"{len(forward):,}", "stage" if len(forward) == 1 else "stages")]
    facts.append(
        (f"{schedule.microbatches:,}", "microbatch" if schedule.microbatches == 1 else "microbatches")
    )
    facts.append((f"{timing.bubble:.0%}", "of the ranks' time is bubbles"))
    y = draw_title(sheet, "Schedule", subtitle, facts)
    y = draw_lanes(sheet, y + 4, _timeline(schedule, timing, names), "{:g}".format, idle="bubble")
    rows = [
        (name, f"{1 - busy / timing.duration:.0%}", alive, _name_stages(schedule, stages, position))
        for position, (name, busy, alive) in enumerate(
            zip(names, timing.busy, schedule.most_alive(), strict=True)
        )
    ]
    y = _draw_rows(sheet, y + 10, rows)
    alike = (
        "A stage's time is in proportion to its parameters."
        if is_weighed
        else "All stages take the same time."
    )
    note = f"A number is a microbatch. Time is in forward passes, and a backward pass takes two. {alike}"
    y = draw_notes(sheet, y + 6, [f"{note} Sending takes none."])

    lines = [f"Schedule {subtitle}: {', '.join(f'{value} {what}' for value, what in facts)}"]
    orders = (f"{name}: {_name_actions(schedule, position)}" for position, name in enumerate(names))
    lines += text.listing(orders, len(names))
    lines += text.listing(
        (f"{name} holds {held}, and waits {waits}" for name, waits, _, held in rows), len(rows)
    )
    return sheet.finish(y, text.join(lines))


def _timeline(schedule: Schedule, timing: Timing, names: Sequence[str]) -> Timeline:
    """Of the stages of one rank, every second is paler."""
    places = {stage: schedule.positions[:stage].count(at) for stage, at in enumerate(schedule.positions)}
    kinds = {
        kind: WORK_COLOURS[kind] for kind in ("forward", "backward", *["weights"] * schedule.defers_weights)
    }
    numbers, key = {kind: number for number, kind in enumerate(kinds)}, list(kinds.items())
    if any(places.values()):
        key += [(f"{kind}, next stage", _paler(colour)) for kind, colour in key]
    lanes = [
        [
            Bar(s.start, s.end, numbers[s.kind] + places[s.stage] % 2 * len(kinds), s.kind, str(s.microbatch))
            for s in spans
        ]
        for spans in timing.spans
    ]
    return Timeline(timing.duration, key, list(zip(names, lanes, strict=True)))


def _name_actions(schedule: Schedule, position: int) -> str:
    """As F0 B0, or with several stages a rank as 2:F0."""
    actions, several = schedule.actions[position], schedule.positions.count(position) > 1
    words = [f"{f'{stage}:' * several}{kind[0].upper()}{microbatch}" for kind, stage, microbatch in actions]
    return " ".join(words[:_MOST_ACTIONS] + ["…"] * (len(words) > _MOST_ACTIONS))


def _name_stages(schedule: Schedule, stages: Sequence[Stage], position: int) -> str:
    def name(number: int) -> str:
        if not stages:
            return f"stage {number}"
        blocks = [folded.label for folded in fold(dict.fromkeys(stages[number].blocks))]
        return f"stage {number}: {', '.join([*blocks, *stages[number].others]) or 'nothing'}"

    return "; ".join(name(number) for number, at in enumerate(schedule.positions) if at == position)


def _draw_rows(sheet: Sheet, y: float, rows: Sequence[tuple[str, str, int, str]]) -> float:
    def draw(y: float, cells: Sequence[object], colour: str = INK) -> None:
        sheet.text(MARGIN, y, str(cells[0]), size=7, room=50, colour=colour)
        for right, cell in zip((92, 190), cells[1:3], strict=True):
            sheet.text(right, y, str(cell), size=7, align="right", colour=colour)
        sheet.text(204, y, str(cells[3]), size=7, room=WIDTH - MARGIN - 204, colour=colour)

    draw(y, ("", "waits", "microbatches alive", "holds"), colour=MUTED)
    for row in rows[:_MOST_ROWS]:
        y += _ROW
        draw(y, row)
    if len(rows) > _MOST_ROWS:
        y += _ROW
        sheet.text(MARGIN, y, f"… and {format_count(len(rows) - _MOST_ROWS, 'other')}", size=7, colour=MUTED)
    return y + 4


def _paler(colour: str) -> str:
    red, green, blue = (0.5 + part / 2 for part in to_rgb(colour))
    return to_hex((red, green, blue))
