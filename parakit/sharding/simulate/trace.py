"""One steady training step as plain data: what each rank computes, sends and holds, in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from parakit.geometry.mesh import Mesh

Device = Literal["cpu", "cuda"]
# "weights" is the half of a backward pass that a zero-bubble schedule puts off. "other" lies between passes.
Phase = Literal["forward", "backward", "weights", "optimizer", "other"]
CATEGORIES = ("parameters", "gradients", "optimizer", "activations", "gathered", "temporaries")


class Compute(NamedTuple):
    """One kernel. Views and bare allocations launch none."""

    operation: str  # As in "mm" or "_softmax".
    kind: Literal["matmul", "attention", "elementwise"]
    flops: (
        int  # As torch's FlopCounterMode counts them: none for elementwise work, and no discount for a mask.
    )
    bytes: int  # Those that it reads and writes.
    dtype: str
    module: str  # With repeats folded, as in "layers.*.mlp".
    is_causal: bool = False  # Of attention, whose kernel then skips about half of `flops`.
    is_recomputed: bool = False
    shapes: tuple[tuple[int, ...], ...] = ()  # Of the inputs of a matmul or of attention.
    calls: int = 1  # The host's dispatches: this one, and the views and allocations since the last kernel.
    is_data_parallel: bool = False  # It only casts, copies or adds up parameters or gradients, as FSDP does.


class Collective(NamedTuple):
    """A collective, where it is issued. Unless it blocks, the rank computes on until a Wait names it."""

    operation: str  # all_gather, reduce_scatter, all_reduce, all_to_all, broadcast, send or recv.
    axes: tuple[str, ...]
    bytes: int  # The result of an all-gather, and the input of any other.
    module: str
    is_blocking: bool = True
    is_on_host: bool = False  # A few numbers that the hosts exchange, while the device works on.
    purpose: str = "activations"  # Or "parameters", "gradients" or "bookkeeping".


class Wait(NamedTuple):
    """The rank needs the result of a collective: the latest one if `back` is 0, the one before if 1."""

    back: int


class Allocation(NamedTuple):
    """Memory that is taken, or given back if `bytes` is negative."""

    category: str
    module: str
    bytes: int


Event = Compute | Collective | Wait | Allocation


class Span(NamedTuple):
    """A stretch of a step. Its repeats share the very same `events`, so work can be cached by their id."""

    phase: Phase
    microbatch: int | None
    stage: (
        int | None
    )  # Of a pipeline. The spans in a row with one phase, microbatch and stage are one action.
    block: str  # As in "layers.3", or "" outside the model's repeated blocks.
    events: tuple[Event, ...]


@dataclass(frozen=True, eq=False, repr=False)
class RankTrace:
    """The step of the first of `ranks`, which stands for them all. It starts and ends holding `held`."""

    ranks: tuple[int, ...]
    held: tuple[Allocation, ...]
    spans: tuple[Span, ...]

    def events(self) -> Iterator[Event]:
        for span in self.spans:
            yield from span.events


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """A step on a whole mesh: `ranks` has one RankTrace, or one for each position of a pipeline, in order."""

    mesh: Mesh
    device: Device  # Whose kernels ran. Nothing else about the hardware changes a trace.
    ranks: tuple[RankTrace, ...]
    rows: int  # Of the global batch.
    tokens: int  # Its rows times their length, if it holds ids. Otherwise its rows.
    assumptions: tuple[str, ...]
    others: tuple[RankTrace, ...] = ()  # Ranks with fewer rows or smaller pieces than those above.
