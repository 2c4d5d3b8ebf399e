"""One training step as the views see it: a curve of memory, and lanes of work."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from parakit.geometry.mesh import Ints
from parakit.geometry.text import format_bytes
from parakit.planning.step_time import Span, StepTime
from parakit.views.palette import BUSY, COLLECTIVE_COLOURS, IDLE, MEMORY_COLOURS, WORK_COLOURS
from parakit.views.scene import name_ranks

if TYPE_CHECKING:
    from parakit.sharding.simulate.hardware import Hardware
    from parakit.sharding.simulate.result import MemoryProfile, SimulatedRun

_STRETCHES = 300
_MOST_MODULES = 6
_MOST_POSITIONS_WITH_LINKS = 4
_COMPUTE = "compute"


@dataclass(frozen=True, eq=False)
class Curve:
    """What some ranks hold over a step. A point lies `at` a share of the step's operations.

    `bytes` has a row for each of MEMORY_COLOURS, and `phases` are (name, colour, from, to).
    """

    name: str
    at: list[float]
    bytes: Ints
    places: list[str]
    peak: int
    phases: list[tuple[str, str, float, float]]
    modules: list[tuple[str, int]]

    @property
    def peak_bytes(self) -> int:
        return int(self.bytes[:, self.peak].sum())


class Bar(NamedTuple):
    """`kind` indexes the timeline's kinds, and `mark` is short enough to be written inside."""

    start: float
    end: float
    kind: int
    label: str
    mark: str


class Timeline(NamedTuple):
    """`kinds` are (name, colour), and `lanes` are (name, bars in their order)."""

    length: float
    kinds: list[tuple[str, str]]
    lanes: list[tuple[str, list[Bar]]]


def name_limit(hardware: Hardware) -> str:
    return f"limit: {format_bytes(hardware.usable_memory)} of {format_bytes(hardware.memory)}"


def name_positions(run: SimulatedRun) -> list[str]:
    """Each position along a pipeline, as "pp=0". Without a pipeline there is one, which has no name."""
    return [_name_position(run, traced.ranks[0]) for traced in run.trace.ranks]


def _name_position(run: SimulatedRun, rank: int) -> str:
    places, own = (
        [run.mesh.coordinate(traced.ranks[0]) for traced in run.trace.ranks],
        run.mesh.coordinate(rank),
    )
    return ", ".join(f"{axis}={at}" for axis, at in own.items() if len({place[axis] for place in places}) > 1)


def curve_of(run: SimulatedRun, profile: MemoryProfile) -> Curve:
    """A few hundred points: the lowest and the highest of each stretch, and so the peak."""
    from parakit.sharding.simulate.trace import CATEGORIES

    totals = profile.curve.sum(axis=1)
    count = len(totals)
    kept = {0, count - 1, profile.peak_index}
    for stretch in np.array_split(np.arange(count), min(_STRETCHES, count)):
        kept |= {int(stretch[totals[stretch].argmin()]), int(stretch[totals[stretch].argmax()])}
    points, last = sorted(kept), max(count - 1, 1)
    phases, start = [], 0
    for phase, alike in groupby(profile.phases):
        stop = start + len(list(alike))
        if phase in WORK_COLOURS:
            phases.append((str(phase), WORK_COLOURS[phase], start / last, min(stop / last, 1)))
        start = stop
    position = _name_position(run, profile.ranks[0])
    ranks = name_ranks(np.asarray(profile.ranks))
    return Curve(
        f"{position} ({ranks})" if position else ranks,
        [round(point / last, 5) for point in points],
        profile.curve[points][:, [CATEGORIES.index(kind) for kind in MEMORY_COLOURS]].T,
        [_name_place(profile, point) for point in points],
        points.index(profile.peak_index),
        phases,
        [(name or "(the root)", int(size)) for name, size in profile.modules[:_MOST_MODULES]],
    )


def _name_place(profile: MemoryProfile, point: int) -> str:
    phase, block, microbatch = profile.phases[point], profile.blocks[point], profile.microbatches[point]
    words = "between passes" if phase == "other" else f"in {phase}"
    words += f" of {block}" if block else ""
    return words if microbatch is None or microbatch < 0 else f"{words}, microbatch {microbatch}"


def parts_of(time: StepTime) -> list[tuple[str, float, str]]:
    """Where the step's time goes, as (name, seconds, colour)."""
    colours = {_COMPUTE: BUSY, "bubble": IDLE, **_link_colours(time)}
    return [(name, part, colours[name]) for name, part in time.parts.items() if part > 0]


def _link_colours(time: StepTime) -> dict[str, str]:
    """An axis has one colour, in the parts of the step and in its timeline."""
    axes = dict.fromkeys([*time.exposed, *(span.lane for span in time.timeline if span.lane != _COMPUTE)])
    return dict(zip(map(_name_link, axes), cycle(COLLECTIVE_COLOURS)))


def _name_link(axes: str) -> str:
    return f"{axes} communication"


def timeline_of(time: StepTime, names: Sequence[str]) -> Timeline:
    """A lane for each position's compute, and under it one for each axis that it communicates along."""
    spans: Sequence[Span] = time.timeline
    positions = sorted({span.position for span in spans})
    if len(positions) > _MOST_POSITIONS_WITH_LINKS:
        spans = [span for span in spans if span.lane == _COMPUTE or span.position == positions[0]]
    present = set(map(_kind_of, spans))
    colours = {
        kind: colour for kind, colour in (WORK_COLOURS | _link_colours(time)).items() if kind in present
    }
    numbers = {kind: number for number, kind in enumerate(colours)}

    def lane_of(span: Span) -> tuple[int, bool, str]:
        return span.position, span.lane != _COMPUTE, span.lane

    def bars_of(run: Iterable[Span]) -> list[Bar]:
        return [
            Bar(span.start, span.end, numbers[_kind_of(span)], _name_span(span), _mark(span))
            for span in sorted(run, key=lambda span: span.start)
        ]

    lanes = []
    for (position, is_link, lane), run in groupby(sorted(spans, key=lane_of), lane_of):
        name = f"{lane} links" if is_link else _COMPUTE
        if len(positions) > 1:
            name = f"{names[position]}{f', {name}' * is_link}"
        lanes.append((name, bars_of(run)))
    return Timeline(max([time.seconds, *(span.end for span in spans)]), list(colours.items()), lanes)


def _kind_of(span: Span) -> str:
    return span.kind if span.lane == _COMPUTE else _name_link(span.lane)


def _name_span(span: Span) -> str:
    what = "blocking collectives" if span.kind == "blocking" else span.kind
    return f"{what} of {span.label}" if span.label else what


def _mark(span: Span) -> str:
    """The number of a microbatch or of a block."""
    number = re.search(r"microbatch (\d+)|\.(\d+)$", span.label)
    return number[1] or number[2] if number and span.lane == _COMPUTE else ""
