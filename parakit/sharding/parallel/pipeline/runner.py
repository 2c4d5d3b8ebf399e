"""A rank's part of a pipeline: its gates, and the step from the first parcel to the ranks' agreement."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from parakit.errors import ShardingError
from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.data.reducer import Reducer
from parakit.sharding.parallel.lockstep import Lockstep
from parakit.sharding.parallel.pipeline.absent import Slot
from parakit.sharding.parallel.pipeline.calls import Segment
from parakit.sharding.parallel.pipeline.deferring import make_deferrable
from parakit.sharding.parallel.pipeline.effects import Watch
from parakit.sharding.parallel.pipeline.gates import set_gate
from parakit.sharding.parallel.pipeline.holdings import Holdings
from parakit.sharding.parallel.pipeline.parcels import Form, Parcel, form_of, pack, unpack
from parakit.sharding.parallel.pipeline.passes import Passes
from parakit.sharding.parallel.pipeline.tape import Surroundings, Tape
from parakit.sharding.parallel.pipeline.wire import Wire
from parakit.sharding.parallel.wrapping import wrap_forward
from parakit.sharding.plan.resolved import Resolved
from parakit.sharding.plan.schedules import Schedule, schedule_of
from parakit.sharding.plan.stage_view import stages_by_module
from parakit.sharding.plan.units import has_forward
from parakit.tensors import recovery
from parakit.tensors.compat import pipelines
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.groups import default_device, host_group, process_group
from parakit.tensors.nested import apply_to_tensors

_ATTRIBUTE = "_parakit_runner"


class Work(Protocol):
    """What a step does with its microbatches."""

    def __call__(self, microbatch: int, /) -> Tensor | None:
        """Calls the model. Only the last stage gets further, and returns what to run backward from."""

    def result(self) -> Any:
        """Asked of the last stage when all is done."""


class Report(NamedTuple):
    """What the positions tell each other at the end of a step."""

    error: str | None = None
    missed: dict[Slot, int] | None = None
    gradients: dict[int, bool] | None = None
    has_drawn: bool = False
    result: tuple[bytes, list[Form]] | None = None


def runner_of(module: nn.Module) -> Runner | None:
    """That of a model which was sharded with a pipeline."""
    return vars(module).get(_ATTRIBUTE)


class Runner:
    """Making one attaches it to the model. That comes before the rest of the plan, and `holdings` after."""

    holdings: Holdings

    def __init__(self, whole: Resolved) -> None:
        self.model, self.plan, self._names = whole.model, whole.plan, whole.names
        assert self.plan.pipeline is not None
        mesh, self._axis = self.plan.mesh, self.plan.pipeline.axis
        positions = tuple(stage.position for stage in whole.rules.stages)
        self.wire = Wire(mesh, self._axis, positions)
        self._modules = {name: module for module, name in whole.names.items()}
        self.lockstep = Lockstep(mesh, (self._axis,), self.plan.batch_axes) if max(positions) else None
        others = whole.real_axes(tuple(axis for axis in mesh.axis_names if axis != self._axis))
        self._beside = host_group(process_group(mesh, others)) if others else None
        # A direct call needs all that the model returns, such as its cache, and a loss does not.
        self.needs: dict[str, dict[Slot, int]] = {"loss": {}, "call": {}}
        self._passes: Passes | None = None

        blocks = {self._modules.get(name) for stage in whole.rules.stages for name in stage.blocks}
        self.segments: dict[nn.Module, Segment] = {}
        for module, stages in stages_by_module(whole).items():
            is_held = any(positions[stage] == self.wire.position for stage in stages)
            self.segments[module] = Segment(self._names[module], module, stages, module in blocks, is_held)
        gated, within_blocks = dict(self.segments), {m for block in blocks if block for m in block.modules()}
        for segment in self.segments.values():
            for inner in segment.module.modules():
                # The model may call a layer of its head or its embedding without the module around that.
                if (
                    inner not in within_blocks
                    and has_forward(inner)
                    and any(True for _ in inner.parameters())
                ):
                    gated.setdefault(
                        inner, Segment(self._names[inner], inner, segment.stages, False, segment.is_held)
                    )
                if self.plan.pipeline.kind.defers_weights:
                    make_deferrable(inner)
        for module, segment in gated.items():
            set_gate(module, partial(self._on_call, segment))
        set_gate(self.model, self._on_model_call)
        wrap_forward(self.model, self._forward)
        vars(self.model)[_ATTRIBUTE] = self

    @property
    def tape(self) -> Tape | None:
        """That of the forward pass which is running, if one is."""
        return None if self._passes is None else self._passes.tape

    def run(
        self,
        batch: Any,
        rows: list[int],
        make_work: Callable[[], Work],
        *,
        reduce_once: bool = True,
        purpose: str = "loss",
    ) -> Any:
        """The last stage's result, on every rank. `rows` has those of each microbatch.

        In training, the parameters must have no gradients yet.
        """
        if self._passes is not None:
            raise ShardingError(
                "A pipeline cannot be run from within one of its own steps, such as in loss_fn."
            )
        self._check_same(batch)
        trains, self.rows = torch.is_grad_enabled(), rows
        schedule = schedule_of(self.plan, len(rows), trains=trains)
        # The tape tells writes by the tensors' versions, which inference mode does not count.
        with torch.inference_mode(False), torch.set_grad_enabled(trains):
            buffers, needs = self.holdings.copy_buffers(), self.needs[purpose]
            while True:
                states = randomness.branch_off(self.wire.position)  # Or all stages would drop out alike.
                try:
                    reports, result = self._attempt(schedule, make_work(), needs, reduce_once)
                    if self._is_complete(reports, needs):
                        break
                except BaseException:
                    self._drop_step(trains)
                    raise
                finally:
                    randomness.set_states(states)
                self._drop_step(trains)
                self.holdings.restore_buffers(buffers)
            if any(report.has_drawn for report in reports):
                randomness.rejoin(states)
            self.holdings.complete_gradients(
                {k: v for each in reports for k, v in (each.gradients or {}).items()}
            )
            body, forms = reports[schedule.positions[-1]].result or (b"", [])
            tensors = self.wire.broadcast(schedule.positions[-1], forms, result.tensors if result else [])
            return unpack(Parcel(body, tensors), self.plan.mesh)

    def watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a loss function: it cannot use the tensors of other stages unnoticed."""

        def call(*args: Any) -> Any:
            assert self.tape is not None
            with self.tape.watching():
                return function(*args)

        return call

    def _attempt(
        self, schedule: Schedule, work: Work, needs: dict[Slot, int], reduce_once: bool
    ) -> tuple[list[Report], Parcel | None]:
        model, trains, states = self.model, torch.is_grad_enabled(), randomness.get_states()
        reducers, has_units, result = Reducer.within(model), isinstance(model, FSDPModule), None
        with self.holdings.in_use():
            known = {"away": self.holdings.away(), "buffers": self.holdings.buffer_ids(), "needs": needs}
            around = partial(Surroundings, trains=trains, modules=self._modules, names=self._names, **known)  # type: ignore[arg-type]
            defers = schedule.defers_weights and (reduce_once or not has_units)
            passes = self._passes = Passes(model, self.plan.mesh, self.wire, schedule, around, defers=defers)
            try:
                with ExitStack() as stack:
                    for reducer in reducers:
                        stack.enter_context(reducer.no_sync())
                    if isinstance(model, FSDPModule) and reduce_once:
                        stack.enter_context(pipelines.staying_gathered(model))
                    passes.run(work)
                if not passes.is_broken:
                    if has_units:
                        pipelines.end_step(model, reduce=trains)
                    for reducer in reducers if trains else ():
                        reducer.flush()
                    if self.wire.position == schedule.positions[-1]:
                        result = pack(work.result(), self.plan.mesh)
            finally:
                self._passes = None
                passes.close()
        self.wire.settle(self.wire.unsettled())
        report = Report(
            passes.error and f"{type(passes.error).__name__}: {passes.error}",  # type: ignore[arg-type]
            passes.missed,
            self.holdings.gradient_kinds() if trains else None,
            not randomness.are_equal(states, randomness.get_states()),
            result and (result.body, list(map(form_of, result.tensors))),
        )
        reports = self.wire.gather(report)
        if not any(_new_needs(each, needs) for each in reports):
            if passes.error is not None:
                raise passes.error
            for position, each in enumerate(reports):
                if each.error is not None:
                    raise ShardingError(f"The pipeline failed at {self._axis}={position}. {each.error}")
        return reports, result

    def _is_complete(self, reports: list[Report], needs: dict[Slot, int]) -> bool:
        """Otherwise a stage of some pipeline has lacked a tensor, which it will get from now on."""
        lacked = np.array([any(_new_needs(report, needs) for report in reports)], dtype=np.uint8)
        if not lacked[0] and any(report.missed for report in reports):
            raise ShardingError(
                "A stage uses a tensor of an earlier stage that has changed since it was sent."
            )
        for report in reports:
            needs.update(_new_needs(report, needs))
        if self._beside is not None:
            dist.all_reduce(torch.from_numpy(lacked), dist.ReduceOp.MAX, group=self._beside)
        return not lacked[0]

    def _drop_step(self, trains: bool) -> None:
        self.wire.clear()
        if isinstance(self.model, FSDPModule):
            pipelines.drop_step(self.model)
        if trains:
            self.holdings.drop_gradients()
            for reducer in Reducer.within(self.model):
                reducer.has_unreduced = False
        recovery.reset_after_fault()

    def _check_same(self, batch: Any) -> None:
        try:
            if self.lockstep is not None:
                self.lockstep(lambda _: None, batch)
        except ShardingError as error:
            difference = str(error).partition(" Give them")[0]
            raise ShardingError(
                f"{difference} Every stage reads the batch, so give them the same rows: plan.share(batch) "
                "and pk.Sampler do."
            ) from None

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (tape := self.tape) is None:
            raise ShardingError(
                "A pipeline's forward cannot be called by itself. Call the model, as model(x)."
            )
        with tape.watching():
            output = forward(*args, **kwargs)
        tape.end(output)
        return output

    def _on_call(self, segment: Segment, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (tape := self.tape) is not None and tape.is_watching:
            return tape.call_block(segment, call, args, kwargs)
        if tape is None and not (self._passes and segment.is_held and in_backward()):
            raise ShardingError(
                f"{segment.name!r} is part of a pipeline, so it runs only within the whole model, and within "
                "one stage. Use pk.forward_backward, or call the model under torch.no_grad()."
            )
        return call(*args, **kwargs)

    def _on_model_call(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._passes is not None:
            if self.tape is None or self.tape.is_watching:
                raise ShardingError(
                    "A pipeline runs its model once for a microbatch. Do not call it in loss_fn."
                )
            return call(*args, **kwargs)
        if torch.is_grad_enabled():
            raise ShardingError(
                "A pipeline cannot give an output with gradients, since each rank has only a part of its "
                "history. Train with pk.forward_backward(model, batch, loss_fn), or call the model under "
                "torch.no_grad()."
            )
        return self.run((args, kwargs), [0], partial(_DirectCall, call, (args, kwargs)), purpose="call")


def _new_needs(report: Report, needs: dict[Slot, int]) -> dict[Slot, int]:
    return {slot: stage for slot, stage in (report.missed or {}).items() if stage > needs.get(slot, 0)}


def own_copy(batch: Any) -> Any:
    """A rank may run the model's first lines several times on one microbatch, and they may write to it."""
    return apply_to_tensors(lambda x: x.to(default_device(), non_blocking=x.is_cpu, copy=True), batch)


class Unchanged:
    """Around a call of the model: the stages would each change their own copy of an argument."""

    def __init__(self, arguments: Any) -> None:
        self._watch = Watch({("batch",): arguments})

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if next(self._watch.changes(), None) is not None:
            raise ShardingError(
                "The model changes one of its arguments, such as a cache, which cannot outlast a call of a "
                "pipeline. To generate, pass use_cache=False."
            )


class _DirectCall:
    def __init__(self, call: Callable[..., Any], arguments: Any) -> None:
        self._call, self._arguments = call, arguments

    def __call__(self, _: int) -> None:
        args, kwargs = own_copy(self._arguments)
        with Unchanged((args, kwargs)):
            self._output = self._call(*args, **kwargs)

    def result(self) -> Any:
        return self._output
