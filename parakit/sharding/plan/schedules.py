"""A pipeline's schedule as plain data: what each rank does in which order, and when."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from parakit.errors import ShardingError
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.pipeline import ScheduleKind
from parakit.tensors.compat.schedules import torch_order

Costs = float | Sequence[float]  # One for all stages, or one for each.


class Action(NamedTuple):
    """`kind` is "forward", "backward" or "weights": the gradients that a backward pass has put off."""

    kind: str
    stage: int
    microbatch: int


class Span(NamedTuple):
    """An action, and when it runs."""

    kind: str
    stage: int
    microbatch: int
    start: float
    end: float


@dataclass(frozen=True)
class Timing:
    """`spans` has those of each position along the axis."""

    spans: tuple[tuple[Span, ...], ...]
    duration: float
    busy: tuple[float, ...]

    @property
    def bubble(self) -> float:
        """The part of the ranks' time in which they wait."""
        return 1 - sum(self.busy) / (self.duration * len(self.busy)) if self.duration else 0.0


@dataclass(frozen=True, eq=False)
class Schedule:
    """`actions` has those of each position along the axis, and `positions` the position of each stage."""

    actions: tuple[tuple[Action, ...], ...]
    positions: tuple[int, ...]
    microbatches: int
    defers_weights: bool

    @cached_property
    def turns(self) -> dict[Action, int]:
        """Each action's place in its rank's order."""
        return {action: turn for actions in self.actions for turn, action in enumerate(actions)}

    def source(self, action: Action) -> Action | None:
        """The action of another stage whose result this one needs."""
        return self._neighbour(action, -1)

    def target(self, action: Action) -> Action | None:
        """The action of another stage that needs this one's result."""
        return self._neighbour(action, 1)

    def known_to_have_arrived(self, targets: list[Action], source: Action) -> list[Action]:
        """Those of `targets` that a rank ran no later than `source`, so that they have had their inputs."""
        there = [each for each in targets if self.positions[each.stage] == self.positions[source.stage]]
        return [each for each in there if self.turns[each] <= self.turns[source]]

    def _neighbour(self, action: Action, way: int) -> Action | None:
        kind, stage, microbatch = action
        stage += way if kind == "forward" else -way
        return (
            Action(kind, stage, microbatch)
            if kind != "weights" and 0 <= stage < len(self.positions)
            else None
        )

    def most_alive(self) -> tuple[int, ...]:
        """For each position, the most microbatches whose activations it holds, summed over its stages."""
        change = {"forward": 1, "weights" if self.defers_weights else "backward": -1}
        peaks = []
        for actions in self.actions:
            alive = peak = 0
            for action in actions:
                alive += change.get(action.kind, 0)
                peak = max(peak, alive)
            peaks.append(peak)
        return tuple(peaks)

    def timed(
        self, forward: Costs = 1.0, backward: Costs = 2.0, weights: Costs | None = None, transfer: float = 0.0
    ) -> Timing:
        """When each action runs, if it starts as soon as its rank is free and its input has arrived.

        `backward` is the whole pass, and `weights` the part of it that a zero-bubble schedule puts off: by
        default, half. `transfer` is the time from one rank to the next.
        """
        whole = self._by_stage(backward)
        late = [cost / 2 for cost in whole] if weights is None else self._by_stage(weights)
        early = (
            [cost - part for cost, part in zip(whole, late, strict=True)] if self.defers_weights else whole
        )
        costs = {"forward": self._by_stage(forward), "backward": early, "weights": late}
        spans: list[list[Span]] = [[] for _ in self.actions]
        ends: dict[tuple[str, int, int], float] = {}
        waiting: dict[tuple[str, int, int], int] = {}
        free, count = deque(range(len(spans))), len(self.positions)
        while free:
            position = free.popleft()
            actions, done = self.actions[position], spans[position]
            now = done[-1].end if done else 0.0
            for turn in range(len(done), len(actions)):
                kind, stage, microbatch = action = actions[turn]
                before = stage - 1 if kind == "forward" else stage + 1
                if kind != "weights" and 0 <= before < count:
                    if (end := ends.get((kind, before, microbatch))) is None:
                        waiting[kind, before, microbatch] = position
                        break
                    now = max(now, end + transfer * (self.positions[before] != position))
                done.append(Span(kind, stage, microbatch, now, now + costs[kind][stage]))
                now = ends[action] = done[-1].end
                if action in waiting:
                    free.append(waiting.pop(action))
        assert not waiting, "torch's schedule waits for itself."
        busy = tuple(sum(span.end - span.start for span in done) for done in spans)
        return Timing(tuple(map(tuple, spans)), max(ends.values()), busy)

    def _by_stage(self, costs: Costs) -> list[float]:
        listed = [costs] * len(self.positions) if isinstance(costs, int | float) else list(costs)
        if len(listed) != len(self.positions):
            raise ShardingError(
                f"The schedule has {len(self.positions)} stages, but got {len(listed)} costs."
            )
        return listed


def schedule_of(plan: PlanOptions, microbatches: int | None = None, *, trains: bool = True) -> Schedule:
    """What `forward_backward` runs for a plan, by default with the plan's microbatches."""
    if (pipeline := plan.pipeline) is None:
        raise ShardingError("This plan has no pipeline, and so no schedule. Add pipeline=pk.Pipeline('pp').")
    positions = pipeline.positions(plan.mesh.axis_size(pipeline.axis))
    return _schedule(pipeline.kind, positions, microbatches or plan.microbatch_count, trains)


@lru_cache(maxsize=64)
def _schedule(kind: ScheduleKind, positions: tuple[int, ...], microbatches: int, trains: bool) -> Schedule:
    ranks, by_position = max(positions) + 1, []
    for order in torch_order(kind.torch_name, ranks, len(positions) // ranks, microbatches):
        counts, actions = Counter[tuple[str, int]](), []
        for work in order:
            # What is left of a schedule without some of its actions cannot wait for itself either.
            if counts[work] < microbatches and (trains or work[0] == "forward"):
                actions.append(Action(*work, counts[work]))
                counts[work] += 1
        by_position.append(tuple(actions))
    return Schedule(tuple(by_position), positions, microbatches, kind.defers_weights and trains)
