"""What a probe shows: a step on the whole batch, with no pipeline and no data axes.

Work that is done in parts never costs less in all than when it is done at once. So a probe's figures, divided
by the number of parts, are lower bounds for every plan that splits its work further.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from parakit.sharding.simulate.constants import KERNEL_SECONDS
from parakit.sharding.simulate.hardware import Hardware
from parakit.sharding.simulate.kernels import kernel_seconds
from parakit.sharding.simulate.pricing import fused
from parakit.sharding.simulate.trace import Allocation, Collective, Compute, Event, Span, Trace

BEFORE, AFTER = "(before the blocks)", "(after the blocks)"
# With one row or one head left, a copy can turn into a view. So only this share of them is counted on.
_LASTING = 0.95


@dataclass(eq=False)
class Pass:
    """The forward or the backward pass of one part of the model, without FSDP's own work."""

    seconds: float = 0.0  # In proportion to the rows.
    linear: float = 0.0  # Those of `seconds` that go into products with weights, but not to recompute them.
    overhead: float = 0.0  # Of the device, for any number of rows.
    launching: float = 0.0  # Of the host.
    collectives: Counter[tuple[str, tuple[str, ...], int]] = field(default_factory=Counter)
    kept: int = 0  # The bytes of activations that it leaves.
    peak: int = 0  # The most activations and temporaries, above those that it began with.


@dataclass(frozen=True, eq=False)
class Profile:
    """`parts` has the two passes of each block, and of BEFORE and AFTER. Repeats share one object."""

    rows: int
    parts: dict[str, tuple[Pass, Pass]]
    held: Counter[str]  # Bytes between steps, by category.
    optimizer_seconds: float


def profile_of(trace: Trace, rows: int, hardware: Hardware, compiled: bool) -> Profile:
    """`rows` are those of the traced rank."""
    (rank,) = trace.ranks
    passes: dict[tuple[int, ...], Pass] = {}

    def read(spans: list[Span]) -> Pass:
        key = tuple(id(span.events) for span in spans)
        if key not in passes:
            passes[key] = _read([event for span in spans for event in span.events], hardware, compiled)
        return passes[key]

    forward = _by_part((span for span in rank.spans if span.phase == "forward"), BEFORE, AFTER)
    backward = _by_part((span for span in rank.spans if span.phase == "backward"), AFTER, BEFORE)
    held: Counter[str] = Counter()
    for allocation in rank.held:
        held[allocation.category] += allocation.bytes
    updates = (event for span in rank.spans if span.phase == "optimizer" for event in span.events)
    overhead = KERNEL_SECONDS if hardware.device == "cuda" else 0
    return Profile(
        rows,
        {part: (read(spans), read(backward.get(part, []))) for part, spans in forward.items()},
        held,
        sum(kernel_seconds(event, hardware) - overhead for event in updates if isinstance(event, Compute)),
    )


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
    overhead = KERNEL_SECONDS if hardware.device == "cuda" else 0
    own = [event for event in events if not (isinstance(event, Compute) and event.is_data_parallel)]
    for event in fused(own) if compiled else own:
        if isinstance(event, Compute):
            lasting = _LASTING if event.kind == "elementwise" else 1
            seconds = (kernel_seconds(event, hardware) - overhead) * lasting
            found.seconds += seconds
            is_linear = event.kind == "matmul" and "bmm" not in event.operation
            found.linear += seconds if is_linear and not event.is_recomputed else 0
            found.overhead += overhead * _LASTING
            found.launching += hardware.launch_seconds * event.calls * _LASTING
        elif isinstance(event, Collective) and event.is_blocking and not event.is_on_host:
            found.collectives[event.operation, event.axes, event.bytes] += 1
    return found
