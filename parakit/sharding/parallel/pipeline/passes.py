"""Runs a rank's actions of a schedule, once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel.pipeline import deferring
from parakit.sharding.parallel.pipeline.absent import Slot
from parakit.sharding.parallel.pipeline.draws import Draws
from parakit.sharding.parallel.pipeline.parcels import pack, unpack
from parakit.sharding.parallel.pipeline.tape import Handover, Leave, Surroundings, Tape
from parakit.sharding.parallel.pipeline.wire import Wire
from parakit.sharding.plan.schedules import Action, Schedule
from parakit.tensors.compat.pipelines import end_forward
from parakit.tensors.groups import default_device


class _Forward(NamedTuple):
    handover: Handover
    trained: list[Slot]  # The values that get gradients.
    draws: bytes | None
    is_spoiled: bool


@dataclass
class _Microbatch:
    """What a stage keeps from a forward pass for its backward pass."""

    results: dict[Slot, Tensor] = field(default_factory=dict)  # On the last stage the loss, under None.
    gradients: dict[Slot, Tensor] = field(default_factory=dict)  # Of what it received.
    deferred: deferring.Deferred = field(default_factory=list)


class Passes:
    """A stage that fails does no more work, but still takes and sends every parcel, so that none waits.

    Afterwards `error` is this rank's, `is_broken` says whether any stage it has heard of failed, and `missed`
    has each absent tensor that was used, with the stage that used it.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        wire: Wire,
        schedule: Schedule,
        surroundings: Callable[..., Surroundings],
        *,
        defers: bool,
    ) -> None:
        self._model, self._mesh, self._wire, self._schedule, self._defers = (
            model,
            mesh,
            wire,
            schedule,
            defers,
        )
        own = [stage for stage, position in enumerate(schedule.positions) if position == wire.position]
        self.missed: dict[Slot, int] = {}
        self._around = {
            stage: surroundings(
                stage=stage,
                is_last=stage == len(schedule.positions) - 1,
                runs_later_stage=stage != own[-1],
                on_miss=partial(self._on_miss, stage),
            )
            for stage in own
        }
        self.tape: Tape | None = None
        self.error: Exception | None = None
        self.is_broken = self._is_spoiled = self._is_over = False
        self._alive: dict[tuple[int, int], _Microbatch] = {}

    def run(self, work: Callable[[int], Tensor | None]) -> None:
        """`work(microbatch)` calls the model. On the last stage it returns what to run backward from."""
        for action in self._schedule.actions[self._wire.position]:
            self.perform(action, work)

    def perform(self, action: Action, work: Callable[[int], Tensor | None]) -> None:
        """One action, with its receive and its send."""
        source, target = self._schedule.source(action), self._schedule.target(action)
        received, sent = None if source is None else self._receive(source), None
        try:
            if not self.is_broken:
                sent = pack(self._act(action, received, work), self._mesh)
        except Exception as error:
            # The ranks of a stage with collectives could not tell each other of an error that only one has.
            is_alone = self._mesh.size == len(self._schedule.actions)
            if not (isinstance(error, ShardingError) or self._is_spoiled or is_alone):
                raise
            self.error, self.is_broken = error, True
        if target is not None:
            self._wire.send(action, target, sent or pack(None, self._mesh))

    def close(self) -> None:
        self._is_over = True
        self._alive.clear()
        self._around.clear()

    def _receive(self, source: Action) -> Any:
        received = unpack(self._wire.receive(source), self._mesh)
        self.is_broken |= received is None
        self._wire.settle(self._schedule.known_to_have_arrived(self._wire.unsettled(), source))
        return received

    def _act(self, action: Action, received: Any, work: Callable[[int], Tensor | None]) -> Any:
        key = action.stage, action.microbatch
        kept = self._alive.pop(key, None) or _Microbatch()
        if action.kind == "weights":
            return deferring.catch_up(kept.deferred)
        if action.kind == "forward" or self._schedule.defers_weights:
            self._alive[key] = kept
        with deferring.deferring(kept.deferred) if self._defers else nullcontext():
            if action.kind == "backward":
                return _backward(kept, received)
            return self._forward(action, kept, received or _Forward(Handover(), [], None, False), work)

    def _forward(
        self, action: Action, kept: _Microbatch, received: _Forward, work: Callable[[int], Tensor | None]
    ) -> _Forward | None:
        around, values, draws = self._around[action.stage], received.handover.values, Draws(received.draws)
        self._is_spoiled |= received.is_spoiled
        if received.trained:
            anchor = torch.empty(0, device=default_device(), requires_grad=True)
            for slot in received.trained:
                values[slot] = _Arrival.apply(
                    anchor, [values[slot]], partial(kept.gradients.__setitem__, slot)
                )
        tape = self.tape = Tape(around, received.handover)
        loss = None
        try:
            with draws.repeated(leads=0 in self._around), suppress(Leave):
                loss = work(action.microbatch)
        finally:
            self.tape = None
            tape.close()
        tape.check_overlaps()
        if around.is_last:
            kept.results = {} if loss is None else {None: loss}
            return None
        if around.trains:
            kept.results = {slot: x for slot, x in tape.handover.values.items() if x.requires_grad}
        if isinstance(self._model, FSDPModule):
            end_forward(self._model, list(kept.results.values()))
        return _Forward(tape.handover, list(kept.results), draws.start, self._is_spoiled)

    def _on_miss(self, stage: int, slot: Slot) -> None:
        if self._is_over:
            raise ShardingError(
                "This tensor was made on an earlier stage of the pipeline, in a step that is over, and was "
                "not sent here. Use it in loss_fn, or on the rank that holds its module."
            )
        self.missed[slot], self._is_spoiled = max(stage, self.missed.get(slot, 0)), True


def _backward(kept: _Microbatch, gradients: dict[Slot, Tensor] | None) -> dict[Slot, Tensor]:
    results, kept.results = kept.results, {}
    if gradients:
        torch.autograd.backward([results[slot] for slot in gradients], list(gradients.values()))
    elif gradients is None and (loss := results[None]).requires_grad:
        loss.backward()
    found = {
        slot: gradient.to_dense() if gradient.is_sparse else gradient
        for slot, gradient in kept.gradients.items()
    }
    kept.gradients.clear()
    return found


class _Arrival(torch.autograd.Function):
    """Gives a received tensor a history, so that it can be written in place, and catches its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: list[Tensor], keep: Callable[[Tensor], None]) -> Tensor:
        ctx.keep = keep
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            ctx.keep(gradient)
        return None, None, None
