"""Runs one rank's stages without the others, for a dry run on fake tensors.

What crosses a cut is known only by running the stages before it. So a twin of the model, with all stages in
one process, runs a microbatch first, and a rank then gets parcels of the recorded shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from parakit.sharding.parallel.pipeline.absent import Slot
from parakit.sharding.parallel.pipeline.parcels import Form, Parcel, form_of
from parakit.sharding.parallel.pipeline.runner import Report, Runner, runner_of
from parakit.sharding.parallel.pipeline.wire import Header, Transfers, Wire
from parakit.sharding.plan.resolution import resolve
from parakit.sharding.plan.schedules import Action
from parakit.sharding.plan.stage_view import Plan, on_position


@dataclass
class Recording:
    """`parcels` goes by the kind of action, its stage, and the rows of the microbatch."""

    parcels: dict[tuple[str, int, int], tuple[bytes, list[Form]]] = field(default_factory=dict)
    needs: dict[Slot, int] = field(default_factory=dict)
    report: Report = field(default_factory=Report)


def on_one_position(model: nn.Module, plan: Plan) -> Plan:
    """The plan for the twin of a plain model: the same stages, all on the ranks at position 0."""
    assert plan.pipeline is not None
    stages = resolve(model, plan).rules.stages
    cuts = [stage.blocks[0] for stage in stages[1:]]
    pipeline = replace(plan.pipeline, schedule="interleaved", stages_per_rank=len(stages), cuts=cuts)
    return replace(on_position(plan, 0), pipeline=pipeline)


def record(twin: nn.Module, step: Callable[[], Any], recording: Recording | None = None) -> Recording:
    """Adds what the twin's stages send each other in `step`, which calls `forward_backward`."""
    recording = recording or Recording()
    with _wired(twin, _Recorder, recording) as runner:
        step()
    recording.needs.update(runner.needs["loss"])
    return recording


@contextmanager
def played(model: nn.Module, recording: Recording) -> Iterator[None]:
    """Within it this rank's tensors are still sent and received, but nothing is read of what arrives."""
    with _wired(model, _Player, recording) as runner:
        runner.needs["loss"].update(recording.needs)
        lockstep, runner.lockstep = runner.lockstep, None
        try:
            yield
        finally:
            runner.lockstep = lockstep


@contextmanager
def _wired(model: nn.Module, kind: type[_Tapped], recording: Recording) -> Iterator[Runner]:
    runner = runner_of(model)
    assert runner is not None
    wire, tapped = runner.wire, object.__new__(kind)
    vars(tapped).update(vars(wire), recording=recording, runner=runner)
    runner.wire = tapped
    try:
        yield runner
    finally:
        runner.wire = wire


class _Tapped(Wire):
    recording: Recording
    runner: Runner

    def key_of(self, action: Action) -> tuple[str, int, int]:
        return action.kind, action.stage, self.runner.rows[action.microbatch]


class _Recorder(_Tapped):
    def send(self, source: Action, target: Action, parcel: Parcel) -> None:
        self.recording.parcels[self.key_of(source)] = parcel.body, list(map(form_of, parcel.tensors))
        super().send(source, target, parcel)

    def gather(self, report: Any) -> list[Any]:
        self.recording.report = report
        return [report]


class _Player(_Tapped):
    def _send_header(self, header: Header, peer: int, group: dist.ProcessGroup) -> Transfers:
        return []

    def _receive_header(self, awaited: Action, peer: int, group: dist.ProcessGroup) -> Header:
        return awaited, *self.recording.parcels[self.key_of(awaited)]

    def gather(self, report: Any) -> list[Any]:
        count = max(self._positions) + 1
        return [report if position == self.position else self.recording.report for position in range(count)]
