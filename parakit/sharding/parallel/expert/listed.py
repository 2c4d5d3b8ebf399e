"""Experts that are the members of a list, and that the model's own loop calls as it likes.

A rank cannot know which experts the others will call, or how often. So the ranks work in rounds. In each,
every rank names one call, or says that it has none, and the owners serve all that were named. A rank that
has left the loop keeps serving until none is left. Every rank thus takes part in the same collectives.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from parakit.errors import ShardingError
from parakit.sharding.parallel.collectives import Axis
from parakit.sharding.parallel.expert import threads
from parakit.sharding.parallel.expert.exchange import send_tensors
from parakit.sharding.parallel.expert.load import Tally, is_first_along
from parakit.sharding.parallel.expert.messages import Outline, tell
from parakit.sharding.parallel.pieces import working_piece
from parakit.sharding.parallel.wrapping import recomputed, wrap_forward
from parakit.sharding.plan.experts import ExpertLayer
from parakit.sharding.plan.reductions import layer_scale, mean_scale
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.stale import mark_gathered
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.compat.fsdp import run_as_unit
from parakit.tensors.compat.modules import standing_in
from parakit.tensors.groups import default_device, process_group

_OPEN: list[ListedExperts] = []  # Those whose routing module is running, the innermost last.


def finish_calls(*_: object) -> None:
    """Serves the other ranks until all are here. Any other collective among them must wait for this."""
    if _OPEN:
        _OPEN[-1].serve_the_rest()


@dataclass
class _Expert:
    module: nn.Module
    forward: Callable[..., Any]
    owner: int
    tensors: list[tuple[Placed, float]]  # Each with the factor of its gradient.
    is_recomputed: bool
    tally: Tally
    position: int  # In its list.


class _Call(NamedTuple):
    expert: int
    arguments: Outline
    autocast: torch.dtype | None

    @property
    def tokens(self) -> int:
        return math.prod(self.arguments.forms[0].shape[:-1]) if self.arguments.forms else 0


class ListedExperts:
    """Wraps the forward of the module that routes to one or several lists."""

    def __init__(self, layer: ExpertLayer, resolved: Resolved) -> None:
        plan, axes = resolved.plan, layer.style.axes(resolved.plan.mesh)
        self._caller, self._dtype = layer.caller, plan.param_dtype
        self._name = repr(name) if (name := resolved.names[layer.caller]) else "the model"
        self._axis = Axis(plan.mesh, axes)
        # Ranks that share an expert's gradient must run it together, so they hear of each other's calls too.
        sharing = {*axes, *plan.batch_axes, *plan.data_axes}
        self._everyone = process_group(plan.mesh, [axis for axis in plan.mesh.axis_names if axis in sharing])
        ranks = dist.get_process_group_ranks(self._everyone)
        self._neighbours = [ranks.index(rank) for rank in dist.get_process_group_ranks(self._axis.group)]
        apart = (*plan.batch_axes, plan.pipeline and plan.pipeline.axis)
        self._is_counted = is_first_along(
            plan.mesh, [axis for axis in plan.mesh.axis_names if axis not in apart]
        )
        self._experts: list[_Expert] = []
        self._thread = torch.zeros(())

    def add(
        self, layer: ExpertLayer, tensors: dict[nn.Module, list[Placed]], tally: Tally, resolved: Resolved
    ) -> None:
        again = resolved.layers[layer.module].is_recomputed
        for position, (part, owner) in enumerate(
            zip(layer.parts, layer.owners(resolved.plan.mesh), strict=True)
        ):
            scaled = [
                (p, layer_scale(resolved, p) * (1 if p.unit is None else mean_scale(resolved, p)))
                for p in tensors[part]
            ]
            self._experts.append(_Expert(part, part.forward, owner, scaled, again, tally, position))
            wrap_forward(part, partial(self._call, len(self._experts) - 1))

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._open((args, kwargs))
        try:
            output = forward(*args, **kwargs)
            self.serve_the_rest()
            return threads.tie_off(self._thread, output)
        finally:
            self._close()

    @torch.compiler.disable
    def _open(self, inputs: Any) -> None:
        finish_calls()
        self._thread = threads.start(inputs, any(p.requires_grad for p in self._caller.parameters()))
        _OPEN.append(self)

    @torch.compiler.disable
    def _close(self) -> None:
        _OPEN.pop()
        self._thread = self._thread.detach()

    @torch.compiler.disable
    def serve_the_rest(self) -> None:
        with torch.set_grad_enabled(self._thread.requires_grad):
            while any(calls := tell(None, self._everyone)):
                self._round(calls, [])

    @torch.compiler.disable
    def _call(self, index: int, _: object, /, *args: Any, **kwargs: Any) -> Any:
        expert = self._experts[index]
        name = f"Expert {expert.position} of {expert.tally.name!r}"
        if not _OPEN or _OPEN[-1] is not self:
            raise ShardingError(
                f"{name} was called outside the forward of {self._name}, and its rank "
                "answers only during that. Call that module. To run experts again in the backward pass, "
                "use the plan's recompute=."
            )
        try:
            outline, tensors = Outline.of((args, kwargs))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ShardingError(f"{name} got an argument that cannot be sent to its rank: {error}") from error
        device = default_device().type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        call = _Call(index, outline, autocast)
        expert.tally.add(
            call.tokens * self._is_counted * (np.arange(len(expert.tally.sent)) == expert.position), 0
        )
        with torch.set_grad_enabled(self._thread.requires_grad):
            reply, results = self._round(tell(call, self._everyone), tensors)
        assert reply is not None
        return reply.filled(results if torch.is_grad_enabled() else [each.detach() for each in results])

    def _round(self, calls: list[Any], tensors: list[Tensor]) -> tuple[Outline | None, list[Tensor]]:
        """Serves one call of each rank. Returns the result of this rank's."""
        axis, near = self._axis, [calls[place] for place in self._neighbours]
        owners = [call and self._experts[call.expert].owner for call in near]
        owner = owners[axis.index]
        arrived: list[list[Tensor]] = []
        if any(near):
            sent = [tensors if place == owner else [] for place in range(axis.size)]
            due = [c.arguments.forms if o == axis.index else () for c, o in zip(near, owners, strict=True)]
            self._thread, arrived = send_tensors(axis.group, self._thread, sent, due)

        outlines: dict[int, Outline] = {}
        results: list[list[Tensor]] = [[] for _ in near]
        for index in sorted({call.expert for call in calls if call}):
            if (expert := self._experts[index]).owner == axis.index:
                asking = {place: call for place, call in enumerate(near) if call and call.expert == index}
                expert.tally.add(0, sum(call.tokens for call in asking.values()))
                inputs = [arrived[place] for place in asking]
                for place, answer in zip(
                    asking, self._serve(expert, list(asking.values()), inputs), strict=True
                ):
                    outlines[place], results[place] = answer
        if not any(near):
            return None, []

        replies = tell(outlines, axis.group)
        reply = None if owner is None else replies[owner].get(axis.index) or _like_input(tensors)
        due = [reply.forms if reply and place == owner else () for place in range(axis.size)]
        self._thread, arrived = send_tensors(axis.group, self._thread, results, due)
        return reply, [] if owner is None else arrived[owner]

    def _serve(
        self, expert: _Expert, calls: list[_Call], inputs: list[list[Tensor]]
    ) -> list[tuple[Outline, list[Tensor]]]:
        """Each call runs apart, as it would on its own rank, so an expert may do anything with its input."""
        outlines: list[Outline] = []

        def run(thread: Tensor, *flat: Tensor) -> tuple[Tensor, ...]:
            thread, pieces = self._pieces(expert, thread)
            given, results = iter(flat), list[Tensor]()
            outlines.clear()
            for call in calls:
                args, kwargs = call.arguments.filled([next(given) for _ in call.arguments.forms])
                with standing_in(pieces), _autocast(call.autocast):
                    outline, tensors = Outline.of(expert.forward(*args, **kwargs))
                outlines.append(outline)
                results += tensors
            return thread, *results

        function = partial(recomputed, False, run) if expert.is_recomputed else run
        if isinstance(expert.module, FSDPModule):
            function = partial(run_as_unit, expert.module, function)
        self._thread, *flat = function(self._thread, *(tensor for theirs in inputs for tensor in theirs))
        results = iter(flat)
        return [(outline, [next(results) for _ in outline.forms]) for outline in list(outlines)]

    def _pieces(self, expert: _Expert, thread: Tensor) -> tuple[Tensor, dict[nn.Module, dict[str, Tensor]]]:
        """Plain tensors to compute with. They hang on the thread, to get a gradient even without a call."""
        values = []
        for placed, scale in expert.tensors:
            tensor = placed.current()
            if placed.unit is not None:
                mark_gathered(tensor, placed.name, placed.unit)
            values.append(
                working_piece(tensor, scale, self._dtype) if placed.is_parameter else local_tensor(tensor)
            )
        thread, values = threads.hang_on(thread, values)
        pieces: dict[nn.Module, dict[str, Tensor]] = {}
        for (placed, _), value in zip(expert.tensors, values, strict=True):
            for module, attribute in placed.owners:
                pieces.setdefault(module, {})[attribute] = value
        return thread, pieces


def _autocast(dtype: torch.dtype | None) -> Any:
    """That of the rank that called. The owner may have left the loop, and its autocast with it."""
    device = default_device().type
    if dtype is None and not torch.is_autocast_enabled(device):
        return nullcontext()
    return torch.autocast(device, dtype, enabled=dtype is not None)


def _like_input(tensors: list[Tensor]) -> Outline:
    """In a dry run no other rank answers."""
    return Outline.of(tensors[0])[0]
