"""Runs one rank's stages without the others, for a dry run on fake tensors.

What crosses a cut is known only by running the stages before it. So a twin of the model, with all stages in
one process, runs a microbatch first, and a rank then gets parcels of the recorded shapes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from parakit.sharding.parallel.pipeline.absent import Slot
from parakit.sharding.parallel.pipeline.parcels import Form, Parcel, form_of
from parakit.sharding.parallel.pipeline.runner import Report, Runner, runner_of
from parakit.sharding.parallel.pipeline.wire import Header, Transfers, Wire
from parakit.sharding.plan.pipeline import Stage
from parakit.sharding.plan.schedules import Action, Schedule, schedule_of
from parakit.sharding.plan.stage_view import Plan, on_position

# What the last stage has told the others in turn, by its type. Its reports have the form of the loss.
Results = dict[type, list[Any]]


@dataclass
class Recording:
    """`parcels` goes by the kind of action, its stage, and the rows of the microbatch."""

    results: Results
    parcels: dict[tuple[str, int, int], tuple[bytes, list[Form]]] = field(default_factory=dict)
    needs: dict[Slot, int] = field(default_factory=dict)
    report: Report = field(default_factory=Report)

    def forms_around(self, stage: int) -> dict[tuple[str, int, int], list[Form]]:
        """Of the tensors that a stage receives and sends."""
        near = {("forward", stage - 1), ("forward", stage), ("backward", stage + 1), ("backward", stage)}
        return {(k, s - stage, n): forms for (k, s, n), (_, forms) in self.parcels.items() if (k, s) in near}


def on_one_position(plan: Plan, stages: Sequence[Stage]) -> Plan:
    """The plan for the twin: the same stages, all on the ranks at position 0."""
    assert plan.pipeline is not None
    cuts, count = [stage.blocks[0] for stage in stages[1:]], plan.microbatch_count
    pipeline = replace(
        plan.pipeline, schedule="interleaved", stages_per_rank=len(stages), cuts=cuts, microbatches=count
    )
    return replace(on_position(plan, 0), pipeline=pipeline)


def parcels_to(schedule: Schedule, position: int) -> list[Iterator[Action]]:
    """For each position, the actions whose parcels it sends to this one, in the order in which they come."""

    def is_for_here(action: Action) -> bool:
        return (target := schedule.target(action)) is not None and schedule.positions[
            target.stage
        ] == position

    return [filter(is_for_here, actions) for actions in schedule.actions]


@contextmanager
def recorded(twin: nn.Module, recording: Recording) -> Iterator[None]:
    """Within it `forward_backward` adds to the recording what the twin's stages send each other."""
    with _wired(twin, _Recorder, recording=recording) as runner:
        recording.needs = runner.needs["loss"]
        yield


@contextmanager
def played(
    model: nn.Module, recording: Recording, on_end: Callable[[], None], *, keeps_order: bool
) -> Iterator[None]:
    """Within it this rank's tensors are still sent and received, but not the hosts' messages about them.

    `on_end` is called when its stages are done. Unless it `keeps_order`, a parcel comes just when it is due.
    """
    state = {"on_end": on_end, "keeps_order": keeps_order, "turns": Counter()}
    with _wired(model, _Player, recording=recording, **state) as runner:
        runner.needs["loss"].update(recording.needs)
        yield


@contextmanager
def _wired(model: nn.Module, kind: type[_Tapped], **attributes: Any) -> Iterator[Runner]:
    runner = runner_of(model)
    assert runner is not None
    wire, tapped = runner.wire, object.__new__(kind)
    vars(tapped).update(vars(wire), runner=runner, **attributes)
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
        if isinstance(report, Report):
            self.recording.report = report
        return [report]


class _Player(_Tapped):
    on_end: Callable[[], None]
    keeps_order: bool
    turns: Counter[type]
    _coming: list[Iterator[Action]] | None = None

    def _send_header(self, header: Header, peer: int, group: dist.ProcessGroup) -> Transfers:
        return []

    def _receive_header(self, awaited: Action, peer: int, group: dist.ProcessGroup) -> Header:
        if self.keeps_order:
            schedule = schedule_of(self.runner.plan, len(self.runner.rows), trains=torch.is_grad_enabled())
            self._coming = self._coming or parcels_to(schedule, self.position)
            awaited = next(self._coming[schedule.positions[awaited.stage]])
        return awaited, *self.recording.parcels[self.key_of(awaited)]

    def gather(self, report: Any) -> list[Any]:
        turn, told = self.turns[type(report)], self.recording.results.setdefault(type(report), [])
        self.turns[type(report)] += 1
        if self.position == self._positions[-1]:
            told[turn:] = [report]
        theirs = told[min(turn, len(told) - 1)] if told else report
        if isinstance(report, Report):
            self.on_end()
            self._coming, theirs = None, self.recording.report._replace(result=theirs.result)
        return [report if at == self.position else theirs for at in range(max(self._positions) + 1)]
