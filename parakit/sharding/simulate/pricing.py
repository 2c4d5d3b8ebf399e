"""Turns the events of a span into a few priced steps."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

from parakit.geometry.mesh import Mesh
from parakit.sharding.simulate import constants
from parakit.sharding.simulate.hardware import Hardware
from parakit.sharding.simulate.kernels import kernel_seconds, needed_flops
from parakit.sharding.simulate.links import collective_seconds
from parakit.sharding.simulate.trace import Allocation, Collective, Compute, Event, Wait

# FSDP's copies run outside the compiled graph.
_NEVER_FUSED = ("_chunk_cat", "split_with_sizes_copy", "all_gather_copy_in")
_OF_STATE = ("parameters", "gradients")


class Issue(NamedTuple):
    """A collective that runs beside the computation."""

    lane: str
    operation: str
    seconds: float


@dataclass(frozen=True, eq=False)
class Priced:
    """A span. A float among its steps is the seconds of kernels and of blocking collectives."""

    steps: tuple[float | Issue | Wait | None, ...]
    compute: float
    blocked: dict[str, float]  # By lane.
    sent: float  # The time for what it sends to reach another stage.
    model_flops: float


def lane_of(axes: tuple[str, ...]) -> str:
    return "+".join(axes)


def price(events: tuple[Event, ...], mesh: Mesh, hardware: Hardware, *, fuse: bool) -> Priced:
    """Each collective is one step, so that a Wait can count back: None if nothing need wait for it."""
    is_gpu = hardware.device == "cuda"
    steps: list[float | Issue | Wait | None] = []
    blocked: dict[str, float] = defaultdict(float)
    compute = host = sent = flops = 0.0

    def spend(seconds: float) -> None:
        if steps and isinstance(steps[-1], float):
            steps[-1] += seconds
        else:
            steps.append(float(seconds))

    for event in fused(events) if fuse else events:
        if isinstance(event, Compute):
            seconds = kernel_seconds(event, hardware)
            host += hardware.launch_seconds * event.calls
            flops += 0 if event.is_recomputed else needed_flops(event)
            compute += seconds
            spend(seconds)
        elif isinstance(event, Collective):
            axes = tuple(axis for axis in event.axes if mesh.axis_size(axis) > 1)
            seconds = collective_seconds(event.operation, event.bytes, mesh, axes, hardware)
            calls = constants.HOOK_CALLS if event.purpose in _OF_STATE else constants.COLLECTIVE_CALLS
            host += hardware.launch_seconds * calls
            if event.operation in ("send", "recv") or (is_gpu and event.is_on_host) or not axes:
                sent += seconds if event.operation == "send" else 0
                steps.append(None)
            elif is_gpu and not event.is_blocking:
                steps.append(Issue(lane_of(axes), event.operation, seconds))
            else:  # gloo needs the cores that would compute.
                blocked[lane_of(axes)] += seconds
                spend(seconds)
                steps.append(None)
        elif isinstance(event, Wait):
            steps.append(event)
        elif not is_gpu and event.bytes >= constants.CPU_MAPPED_BYTES:
            seconds = event.bytes * constants.CPU_PAGE_FAULT_PASSES / hardware.memory_bandwidth
            compute += seconds
            spend(seconds)
    # A GPU idles only when the host cannot keep up with it.
    launching = max(0.0, host - compute - sum(blocked.values())) if is_gpu else host
    spend(launching)
    return Priced(tuple(steps), compute + launching, dict(blocked), sent, flops)


def fused(events: Iterable[Event]) -> Iterator[Event]:
    """As torch.compile runs them: a module's elementwise kernels in a row cost what the largest does."""
    work = (event for event in events if not isinstance(event, Allocation))
    for module, group in itertools.groupby(work, _fusing_module):
        run = list(group)
        chosen = run if module is None else [max(run, key=lambda kernel: cast(Compute, kernel).bytes)]
        yield from (event._replace(calls=1) if isinstance(event, Compute) else event for event in chosen)


def _fusing_module(event: Event) -> str | None:
    if isinstance(event, Compute) and event.kind == "elementwise" and event.operation not in _NEVER_FUSED:
        return event.module
    return None
