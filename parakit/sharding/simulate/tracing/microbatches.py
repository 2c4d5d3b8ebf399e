"""Chooses the microbatches that run, and repeats their spans for those that do not.

Of each kind two run. They must have done exactly the same, or an UnrepeatableError has all of them run.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from parakit.sharding.parallel.pipeline.playback import parcels_to
from parakit.sharding.plan.schedules import Action, Schedule
from parakit.sharding.simulate.trace import Allocation, Collective, Event, Span
from parakit.sharding.simulate.tracing.spans import left_by, outline_of

SENT = "(sent)"  # In the place of a block: what is freed once an action's parcel has left.
_LOSS_BYTES = 64  # Of what a microbatch may leave until the end of the step: its loss and its count.


class UnrepeatableError(Exception):
    """Two microbatches of one kind did different things."""


class Sampling(NamedTuple):
    """`chosen` are the microbatches that run. `places` has for each microbatch its like among those."""

    chosen: tuple[int, ...]
    places: tuple[int, ...]

    def pairs(self) -> Iterator[tuple[int, int]]:
        """The places among `chosen` that must be alike."""
        return ((self.places[each], place) for place, each in enumerate(self.chosen))


def sampling_of(kinds: Sequence[Any], *, is_pipelined: bool) -> Sampling:
    """The first makes the gradients, and without a pipeline the last reduces them, so these have no like."""
    chosen: list[int] = []
    found: dict[Any, list[int]] = defaultdict(list)
    places = []
    for index, kind in enumerate(kinds):
        alike = found[kind, index == 0, index == len(kinds) - 1 and not is_pipelined]
        if len(alike) < 2:
            alike.append(len(chosen))
            chosen.append(index)
        places.append(alike[0])
    return Sampling(tuple(chosen), tuple(places))


def in_turn(spans: list[Span], sampling: Sampling) -> list[Span]:
    """The whole step of a plan without a pipeline."""
    if len(sampling.chosen) == len(sampling.places):
        return spans
    groups = [(index, list(group)) for index, group in itertools.groupby(spans, lambda span: span.microbatch)]
    start, end = (group if index is None else [] for index, group in (groups[0], groups[-1]))
    groups = groups[bool(start) : len(groups) - bool(end)]
    if [index for index, _ in groups] != list(range(len(sampling.chosen))):
        raise UnrepeatableError  # As when loss_fn calls the model again.
    for first, second in sampling.pairs():
        _require_alike(groups[first][1], groups[second][1])
    repeated = [
        span._replace(microbatch=index)
        for index, place in enumerate(sampling.places)
        for span in groups[place][1]
    ]
    return _balanced([*start, *repeated, *end], spans, len(sampling.places))


class _Sample(NamedTuple):
    """The spans of an action, cut where the schedule decides the order."""

    receiving: list[Span]
    working: list[Span]
    sent: list[Span]


def scheduled(spans: list[Span], sampling: Sampling, schedule: Schedule, position: int) -> list[Span]:
    """The whole step of a pipeline's rank, from one whose parcels came when asked for and left at once."""
    by_action: dict[tuple[str, int, int], list[Span]] = defaultdict(list)
    start, end = list[Span](), list[Span]()
    for span in spans:
        if span.stage is None or span.microbatch is None:
            (end if by_action else start).append(span)
        else:
            by_action[span.phase, span.stage, span.microbatch].append(span)
    samples = defaultdict(lambda: _Sample([], [], []), {key: _cut(each) for key, each in by_action.items()})
    for kind, stage in {key[:2] for key in by_action}:
        for first, second in sampling.pairs():
            _require_alike(by_action[kind, stage, first], by_action[kind, stage, second])

    def sample_of(action: Action) -> _Sample:
        return samples[action.kind, action.stage, sampling.places[action.microbatch]]

    channels, arrived = parcels_to(schedule, position), set[Action]()
    repeated, unsettled = start, dict[Action, Action]()
    for action in schedule.actions[position]:
        parts = []
        if (source := schedule.source(action)) is not None and schedule.positions[source.stage] != position:
            while source not in arrived:
                arrived.add(origin := next(channels[schedule.positions[source.stage]]))
                parts += sample_of(schedule.target(origin) or action).receiving
            for target in schedule.known_to_have_arrived(list(unsettled), source):
                parts += sample_of(unsettled.pop(target)).sent
        parts += sample_of(action).working
        if (target := schedule.target(action)) is not None and schedule.positions[target.stage] != position:  # type: ignore[assignment]
            unsettled[target] = action
        repeated += [Span(action.kind, action.microbatch, action.stage, *span[3:]) for span in parts]  # type: ignore[arg-type]
    reducing = list(itertools.takewhile(lambda span: span.phase == "backward", end))
    last = [Span("other", None, None, *span[3:]) for a in unsettled.values() for span in sample_of(a).sent]
    return _balanced([*repeated, *reducing, *last, *end[len(reducing) :]], spans, len(sampling.places))


def _cut(spans: list[Span]) -> _Sample:
    first, *working = [span for span in spans if span.block != SENT] or [spans[0]._replace(events=())]
    count = max((index + 1 for index, event in enumerate(first.events) if _is_receive(event)), default=0)
    receiving, rest = (first._replace(events=part) for part in (first.events[:count], first.events[count:]))
    sent = [span._replace(block="") for span in spans if span.block == SENT]
    return _Sample([receiving] * bool(count), [rest] * bool(rest.events) + working, sent)


def _is_receive(event: Event) -> bool:
    return isinstance(event, Collective) and event.operation == "recv"


def _require_alike(first: Sequence[Span], second: Sequence[Span]) -> None:
    one, other = ([outline_of(span._replace(microbatch=None)) for span in each] for each in (first, second))
    if one != other:
        raise UnrepeatableError


def _balanced(repeated: list[Span], sampled: list[Span], count: int) -> list[Span]:
    """Gives back the losses of the repeats before the optimizer's step, if that is all that they left."""
    left = Counter(left_by(repeated))
    left.subtract(left_by(sampled))
    if any(abs(size) > _LOSS_BYTES * count for size in left.values()):
        raise UnrepeatableError
    frees = tuple(Allocation(*key, -size) for key, size in left.items() if size)
    at = next((index for index, span in enumerate(repeated) if span.phase == "optimizer"), len(repeated))
    return [*repeated[:at], Span("other", None, None, "", frees), *repeated[at:]] if frees else repeated
