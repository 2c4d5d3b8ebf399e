"""Plays a trace on given hardware, and so finds the time of its step."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from parakit.errors import ShardingError
from parakit.planning.step_time import Span, StepTime
from parakit.sharding.simulate.hardware import Hardware
from parakit.sharding.simulate.pricing import Issue, Priced, price
from parakit.sharding.simulate.trace import Compute, RankTrace, Trace

# A phase, a microbatch and a stage.
_Key = tuple[str, int | None, int | None]


class _Action(NamedTuple):
    key: _Key
    spans: list[tuple[str, Priced]]


def time_step(trace: Trace, hardware: Hardware, compiled: bool = False) -> StepTime:
    """`compiled` is for blocks under torch.compile, which fuses their elementwise kernels."""
    ranks = _play(trace, hardware, compiled, draw=False)
    busiest = max(ranks, key=lambda rank: rank.compute + sum(rank.exposed.values()))
    idle = max(rank.now for rank in ranks) - busiest.compute - sum(busiest.exposed.values())
    return StepTime(
        compute=busiest.compute,
        exposed={lane: seconds for lane, seconds in busiest.exposed.items() if seconds},
        bubble=max(idle, 0.0) if len(ranks) > 1 else 0.0,
        tokens=trace.tokens,
        model_flops=sum(rank.flops * len(of.ranks) for rank, of in zip(ranks, trace.ranks, strict=True)),
        peak_flops=hardware.peak_flops(_main_dtype(trace.ranks[0])) * trace.mesh.size,
        make_timeline=partial(_timeline, trace, hardware, compiled),
    )


def _timeline(trace: Trace, hardware: Hardware, compiled: bool) -> tuple[Span, ...]:
    return tuple(span for rank in _play(trace, hardware, compiled, draw=True) for span in rank.drawn or ())


def _play(trace: Trace, hardware: Hardware, compiled: bool, *, draw: bool) -> list[_Rank]:
    """Each rank goes on until it needs what another stage has not yet made."""
    prices: dict[int, Priced] = {}

    def actions(rank: RankTrace) -> Iterator[_Action]:
        for key, spans in itertools.groupby(rank.spans, lambda s: (s.phase, s.microbatch, s.stage)):
            fuse, priced = compiled and key[0] != "optimizer", []
            for span in spans:
                if (known := prices.get(id(span.events))) is None:
                    known = prices[id(span.events)] = price(span.events, trace.mesh, hardware, fuse=fuse)
                priced.append((span.block, known))
            yield _Action(key, priced)

    queues = [deque(actions(rank)) for rank in trace.ranks]
    ranks = [_Rank(position, draw, by_block=len(queues) == 1) for position in range(len(queues))]
    left = Counter(action.key for queue in queues for action in queue)
    arrivals: dict[_Key, tuple[float, float]] = {}
    while any(queues):
        before = sum(map(len, queues))
        for rank, queue in zip(ranks, queues, strict=True):
            while queue and not left[source := _source(queue[0].key)]:
                action = queue.popleft()
                rank.now = max(rank.now, sum(arrivals.get(source, ())))
                sent = rank.run(action)
                arrivals[action.key] = (rank.now, max(sent, arrivals.get(action.key, (0, 0))[1]))
                left[action.key] -= 1
        if sum(map(len, queues)) == before:
            raise ShardingError("The stages of this pipeline wait for each other, so its step has no time.")
    return ranks


def _source(key: _Key) -> _Key:
    """The action of another stage that this one needs, or one that does not exist."""
    phase, microbatch, stage = key
    if stage is None or microbatch is None or phase not in ("forward", "backward"):
        return ("", None, None)
    return (phase, microbatch, stage - 1 if phase == "forward" else stage + 1)


class _Rank:
    """The clocks of one rank: its computation's, and one for the collectives along each set of axes."""

    def __init__(self, position: int, draw: bool, by_block: bool) -> None:
        self.position, self.by_block = position, by_block
        self.now = self.compute = self.flops = 0.0
        self.exposed: dict[str, float] = defaultdict(float)
        self.drawn: list[Span] | None = [] if draw else None
        self._free: dict[str, float] = defaultdict(float)
        self._issued: list[tuple[Issue, float] | None] = []
        self._gathered = 0.0  # When the rank began to use the last parameters that it gathered.

    def run(self, action: _Action) -> float:
        """Returns the time that its result takes to reach the next stage."""
        phase, microbatch, stage = action.key
        start = self.now
        for block, priced in action.spans:
            self._run_span(phase, block, priced)
        if not self.by_block:
            label = "" if microbatch is None else f"microbatch {microbatch}, stage {stage}"
            self._draw("compute", phase, label, start, self.now)
        return sum(priced.sent for _, priced in action.spans)

    def _run_span(self, phase: str, block: str, priced: Priced) -> None:
        start = self.now
        for step in priced.steps:
            if isinstance(step, float):
                self.now += step
            elif step is None:
                self._issued.append(None)
            elif isinstance(step, Issue):
                self._issue(step, phase, block)
            elif step.back < len(self._issued) and (awaited := self._issued[-1 - step.back]):
                issue, end = awaited
                if end > self.now:
                    self.exposed[issue.lane] += end - self.now
                    start += end - self.now
                    self.now = end
                if issue.operation == "all_gather":
                    self._gathered = self.now
        self.compute += priced.compute
        self.flops += priced.model_flops
        for lane, seconds in priced.blocked.items():
            self.exposed[lane] += seconds
            if self.drawn is not None and self.by_block:  # A block's many small ones are drawn as one.
                self._draw(lane, "blocking", block, start, start + seconds)
                start += seconds
        if self.by_block:
            self._draw("compute", phase, block, start, self.now)

    def _issue(self, issue: Issue, phase: str, block: str) -> None:
        start = self.now
        if issue.operation == "all_gather" and phase == "forward":
            # The host runs ahead, so FSDP gathers a unit while the device is still at the one before.
            start = self._gathered
        elif issue.operation == "all_reduce" and self._issued and (last := self._issued[-1]):
            start = max(start, last[1]) if last[0].operation == "reduce_scatter" else start
        start = max(start, self._free[issue.lane])
        self._free[issue.lane] = start + issue.seconds
        self._issued.append((issue, start + issue.seconds))
        self._draw(issue.lane, issue.operation, block, start, start + issue.seconds)

    def _draw(self, lane: str, kind: str, label: str, start: float, end: float) -> None:
        if self.drawn is not None and end > start:
            self.drawn.append(Span(self.position, lane, kind, label, start, end))


def _main_dtype(rank: RankTrace) -> str:
    flops: Counter[str] = Counter()
    for events in {id(span.events): span.events for span in rank.spans}.values():
        for event in events:
            if isinstance(event, Compute):
                flops[event.dtype] += event.flops
    return max(flops, key=flops.__getitem__, default="float32")
