"""What a probe shows: the passes of one microbatch through each block, without a pipeline.

Work that is done in parts never costs less in all than when it is done at once. So a probe's figures, divided
by the number of parts, are lower bounds for every plan that splits its work further.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from parakit.sharding.simulate.constants import KERNEL_SECONDS
from parakit.sharding.simulate.hardware import Hardware
from parakit.sharding.simulate.kernels import kernel_seconds
from parakit.sharding.simulate.pricing import fused
from parakit.sharding.simulate.timing import time_step
from parakit.sharding.simulate.trace import Allocation, Collective, Compute, Event, Span, Trace, Wait

BEFORE, AFTER = "(before the blocks)", "(after the blocks)"


@dataclass(eq=False)
class Pass:
    """The forward or the backward pass of one part of the model, without the work of the data axes."""

    products: float = 0.0  # Seconds in matrix products and attention.
    elementwise: float = 0.0
    copies: float = 0.0  # Seconds in kernels that other shapes may turn into views.
    linear: float = 0.0  # Those of `products` that have a weight, and recompute nothing.
    kernels: int = 0
    calls: int = 0  # Of the host.
    summing: float = 0.0  # Seconds in which gradients are added to those of earlier microbatches.
    collectives: Counter[tuple[str, tuple[str, ...], int]] = field(default_factory=Counter)
    kept: int = 0  # The bytes of activations that it leaves.
    peak: int = 0  # The most activations and temporaries, above those that it began with.


class Part(NamedTuple):
    """`summing` is what each microbatch after the first takes more."""

    forward: Pass
    backward: Pass
    summing: float

    @property
    def passes(self) -> tuple[Pass, Pass]:
        return self.forward, self.backward


@dataclass(frozen=True, eq=False)
class Profile:
    """`parts` has each block, and BEFORE and AFTER. Repeats are equal."""

    rows: int
    parts: dict[str, Part]
    held: Counter[str]  # Bytes between steps, by category.
    optimizer_seconds: float
    gradients: int  # The bytes that the optimizer gets.


def profile_of(trace: Trace, rows: int, hardware: Hardware, compiled: bool) -> Profile:
    """`rows` are those of the first microbatch."""
    (rank,) = trace.ranks
    passes: dict[tuple[int, ...], Pass] = {}

    def read(spans: list[Span]) -> Pass:
        key = tuple(id(span.events) for span in spans)
        if key not in passes:
            passes[key] = _read([event for span in spans for event in span.events], hardware, compiled)
        return passes[key]

    def of(phase: str, microbatch: int) -> Iterable[Span]:
        return (span for span in rank.spans if span.phase == phase and (span.microbatch or 0) == microbatch)

    forward = _by_part(of("forward", 0), BEFORE, AFTER)
    first, second = (_by_part(of("backward", microbatch), AFTER, BEFORE) for microbatch in range(2))
    parts = {}
    for name, spans in forward.items():
        backward, again = read(first.get(name, [])), read(second.get(name, []))
        parts[name] = Part(read(spans), backward, max(0.0, again.summing - backward.summing))
    held: Counter[str] = Counter()
    for allocation in rank.held:
        held[allocation.category] += allocation.bytes
    updates = (event for span in rank.spans if span.phase == "optimizer" for event in span.events)
    updating = sum(_scaling_seconds(event, hardware) for event in updates if isinstance(event, Compute))
    passing = (span for span in rank.spans if span.phase in ("forward", "backward"))
    made = (event for span in passing for event in span.events if isinstance(event, Allocation))
    return Profile(rows, parts, held, updating, sum(e.bytes for e in made if e.category == "gradients"))


def ends_without_data_axes(trace: Trace, hardware: Hardware, compiled: bool) -> np.ndarray:
    """When each position of a pipeline would be through its actions, if FSDP's work took no time."""
    bare: dict[int, tuple[Event, ...]] = {}

    def stripped(span: Span) -> Span:
        if id(span.events) not in bare:
            bare[id(span.events)] = tuple(_without_data_axes(span.events, span.microbatch is not None))
        return span._replace(events=bare[id(span.events)])

    ranks = tuple(replace(rank, spans=tuple(map(stripped, rank.spans))) for rank in trace.ranks)
    ends = np.zeros(len(ranks))
    for span in time_step(replace(trace, ranks=ranks), hardware, compiled).timeline:
        ends[span.position] = max(ends[span.position], span.end * (span.lane == "compute"))
    return ends


def _without_data_axes(events: Iterable[Event], is_action: bool) -> Iterator[Event]:
    for event in events:
        if isinstance(event, Collective):  # Each stays, since a Wait counts back.
            is_own = event.purpose == "activations" and {"rep", "dp"}.isdisjoint(event.axes)
            yield event if is_action and (is_own or event.operation == "send") else event._replace(axes=())
        elif isinstance(event, Compute):
            yield from [event] * (is_action and (not event.is_data_parallel or event.operation == "add_"))
        elif isinstance(event, Wait):
            yield event


def kernel_overhead(hardware: Hardware) -> float:
    return KERNEL_SECONDS if hardware.device == "cuda" else 0.0


def _scaling_seconds(kernel: Compute, hardware: Hardware) -> float:
    return kernel_seconds(kernel, hardware) - kernel_overhead(hardware)


def _by_part(spans: Iterable[Span], first: str, last: str) -> dict[str, list[Span]]:
    """What runs between two blocks goes with the one before."""
    parts: dict[str, list[Span]] = {first: []}
    current, loose = first, list[Span]()
    for span in spans:
        if span.block:
            parts[current] += loose
            current, loose = span.block, []
            parts.setdefault(current, []).append(span)
        else:
            loose.append(span)
    parts[last] = loose
    return parts


def _read(events: list[Event], hardware: Hardware, compiled: bool) -> Pass:
    found, live = Pass(), 0
    for event in events:
        if isinstance(event, Allocation) and event.category in ("activations", "temporaries"):
            live += event.bytes
            found.peak = max(found.peak, live)
            found.kept += event.bytes if event.category == "activations" else 0
        elif isinstance(event, Compute) and event.operation == "add_" and not compiled:
            found.summing += kernel_seconds(event, hardware)
        elif isinstance(event, Collective) and _delays(event, hardware):
            found.collectives[event.operation, event.axes, event.bytes] += 1
    own = [event for event in events if not (isinstance(event, Compute) and event.is_data_parallel)]
    for event in fused(own) if compiled else own:
        if isinstance(event, Compute):
            seconds = _scaling_seconds(event, hardware)
            found.kernels, found.calls = found.kernels + 1, found.calls + event.calls
            if event.kind != "elementwise":
                found.products += seconds
                is_linear = event.kind == "matmul" and "bmm" not in event.operation
                found.linear += seconds if is_linear and not event.is_recomputed else 0
            elif event.operation == "clone":
                found.copies += seconds
            else:
                found.elementwise += seconds
    return found


def _delays(call: Collective, hardware: Hardware) -> bool:
    """Whether it holds up the computation, whatever the data axes are."""
    is_waited_for = hardware.device == "cpu" or (call.is_blocking and not call.is_on_host)
    return is_waited_for and call.purpose == "activations" and {"rep", "dp"}.isdisjoint(call.axes)
