"""Traces a search's plans. A second process works ahead, on what the search will probably ask for next."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from parakit.errors import ShardingError
from parakit.sharding.search.choices import Choice
from parakit.sharding.search.probes import batch_for_probes
from parakit.sharding.search.study import Study
from parakit.sharding.simulate.simulator import Simulator
from parakit.sharding.simulate.trace import Trace
from parakit.tensors.cores import usable_cores

_PATIENCE = 3.0  # Seconds. A shorter search would gain less than a second process takes to start.


class Need(NamedTuple):
    """A trace that would tell more about a plan: its own, or that of a probe."""

    traced: Choice
    is_probe: bool = False


class Tracers:
    """What it makes ahead stays unseen until it is asked for, so no result depends on the timing."""

    def __init__(self, study: Study) -> None:
        self._study, self._start = study, time.monotonic()
        cores = len(usable_cores())
        plans = Simulator(study.model, study.batch, study.loss_fn, study.optimizer)
        self._for_plans = self._for_probes = [plans, copy.copy(plans)][:cores]
        if (batch := batch_for_probes(study.batch)) is not study.batch:
            self._for_probes = [Simulator(study.model, batch, study.loss_fn, study.optimizer)]
        self._running: dict[Simulator, tuple[Need, Connection]] = {}
        self._done: dict[Need, Trace | ShardingError] = {}

    def trace(self, need: Need, upcoming: Sequence[Need] = ()) -> Trace:
        """Raises the planner's or the dry run's refusal."""
        while True:
            is_long = time.monotonic() - self._start > _PATIENCE
            for each in (need, *upcoming) if is_long else (need,):
                self._begin(each)
            if need in self._done:
                break
            self._collect()
        if isinstance(found := self._done.pop(need), ShardingError):
            raise found
        return found

    def _begin(self, need: Need) -> None:
        able = self._for_probes if need.is_probe else self._for_plans
        idle = next((each for each in able if each not in self._running), None)
        if idle is None or need in self._done or any(need == each for each, _ in self._running.values()):
            return
        try:
            self._running[idle] = (
                need,
                idle.request(self._study.plan(need.traced), self._study.hardware.device),
            )
        except ShardingError as error:
            self._done[need] = error

    def _collect(self) -> None:
        ready = wait([connection for _, connection in self._running.values()])
        for simulator, (need, connection) in list(self._running.items()):
            if connection in ready:
                del self._running[simulator]
                try:
                    self._done[need] = simulator.reply()
                except ShardingError as error:
                    self._done[need] = error

    def close(self) -> None:
        for simulator in (*self._for_plans, *self._for_probes):
            simulator.close()
