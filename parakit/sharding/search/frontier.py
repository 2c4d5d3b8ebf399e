"""Best-first search: always works on the plan with the lowest bound, until no bound beats the best plans."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

from parakit.errors import ShardingError
from parakit.planning.step_time import StepTime
from parakit.sharding.search.bounds import Bound, Bounds, probes_of
from parakit.sharding.search.choices import Choice
from parakit.sharding.search.profiles import Profile, profile_of
from parakit.sharding.search.study import Study
from parakit.sharding.simulate.memory import peak_bytes
from parakit.sharding.simulate.simulator import Simulator
from parakit.sharding.simulate.timing import time_step
from parakit.sharding.simulate.trace import Trace


class Outcome(NamedTuple):
    """What a dry run showed."""

    time: StepTime
    bytes: int
    trace: Trace


class Frontier:
    """What is known about each choice: an outcome, a refusal, or else a bound."""

    def __init__(self, study: Study, simulator: Simulator) -> None:
        self.study, self._simulator = study, simulator
        self.outcomes: dict[Choice, Outcome] = {}
        self.refusals: dict[Choice, str] = {}
        self.profiles: dict[Choice, Profile] = {}
        self.traces = self.tokens = 0
        self._failed: dict[Choice, str] = {}
        self._played: dict[Choice, Bound] = {}
        self._bounds = Bounds(study, self.profiles)
        self._probe(Choice())
        if self._failed:  # The model itself is at fault.
            raise ShardingError(self._failed[Choice()])

    def bound(self, choice: Choice) -> Bound:
        return self._played.get(choice) or self._bounds(choice)

    def fitting(self) -> list[Choice]:
        """From the fastest. Of two that are as fast, the smaller comes first."""
        limit = self.study.hardware.usable_memory
        found = {choice: (o.time.seconds, o.bytes) for choice, o in self.outcomes.items() if o.bytes <= limit}
        return sorted(found, key=found.__getitem__)

    def find_fastest(self, choices: list[Choice], keep: int, report: Callable[[int], None]) -> None:
        """Dry-runs all that could be among the `keep` fastest that fit. `report` hears how many are open."""
        limit, enough = self.study.hardware.usable_memory, math.inf
        bounds = ((self.bound(choice), index) for index, choice in enumerate(choices))
        queue = sorted((bound.seconds, index) for bound, index in bounds if bound.bytes <= limit)
        while queue and queue[0][0] <= enough:
            seconds, index = heapq.heappop(queue)
            bound, traces = self.bound(choices[index]), self.traces
            if bound.bytes > limit:
                continue
            if bound.seconds > seconds or self._refine(choices[index]):
                heapq.heappush(queue, (max(seconds, bound.seconds), index))
            elif len(fitting := self.fitting()) >= keep:
                enough = self.outcomes[fitting[keep - 1]].time.seconds
            if self.traces > traces:
                report(sum(seconds <= enough for seconds, _ in queue))

    def find_small(self, choices: list[Choice], most_traces: int) -> None:
        """Dry-runs a plan that may be the smallest, to show what fills the memory when nothing fits."""
        queue = sorted((self.bound(choice).bytes, index) for index, choice in enumerate(choices))
        last = self.traces + most_traces
        while queue:
            size, index = heapq.heappop(queue)
            choice = choices[index]
            if choice in self.refusals:
                continue
            if choice in self.outcomes:
                return
            if self.traces >= last:
                self.dry_run(choice)
            elif self.bound(choice).bytes <= size:
                self._refine(choice)
            heapq.heappush(queue, (max(size, self.bound(choice).bytes), index))

    def dry_run(self, choice: Choice) -> None:
        try:
            trace = self._trace(choice)
        except ShardingError as error:
            self.refusals[choice] = str(error)
            return
        time = time_step(trace, self.study.hardware, self.study.compiled)
        self.outcomes[choice] = Outcome(time, max(map(peak_bytes, (*trace.ranks, *trace.others))), trace)

    def _refine(self, choice: Choice) -> bool:
        """Takes the cheapest next step towards a choice's figures. False if that has settled it."""
        probes = probes_of(choice)
        if probes[-1] in self._failed:
            self.refusals[choice] = self._failed[probes[-1]]
            return False
        for probe in probes:
            if probe not in self.profiles and probe not in self._failed:
                self._probe(probe)
                return True
        if choice.pp > 1 and choice not in self._played:
            self._played[choice] = self._bounds(choice, played=True)
            return True
        self.dry_run(choice)
        return False

    def _probe(self, probe: Choice) -> None:
        study = self.study
        try:
            trace = self._trace(probe)
        except ShardingError as error:
            self._failed[probe] = str(error)
            return
        self.tokens = trace.tokens
        self.profiles[probe] = profile_of(
            trace, math.ceil(study.rows / probe.ep), study.hardware, study.compiled
        )

    def _trace(self, choice: Choice) -> Trace:
        self.traces += 1
        return self._simulator.trace(self.study.plan(choice), device=self.study.hardware.device)
