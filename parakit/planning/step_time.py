"""How long a training step takes, and where the time goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pandas as pd


def format_seconds(seconds: float) -> str:
    """Three digits.

    >>> format_seconds(2.5), format_seconds(0.01234), format_seconds(4e-5)
    ('2.5 s', '12.3 ms', '40 µs')
    """
    if seconds >= 0.9995 or not seconds:
        return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


class Span(NamedTuple):
    """Something that a rank does from `start` to `end`, in seconds from the start of the step."""

    position: int  # Along the pipeline's axis, and 0 without one.
    lane: str  # "compute", or the axes of a collective, as in "dp" or "dp+cp".
    kind: str  # "forward", "backward", "weights", "optimizer", or the name of a collective.
    label: str  # A module or a microbatch.
    start: float
    end: float


@dataclass(frozen=True, repr=False)
class StepTime:
    """A model of one step's time. `compute`, `exposed` and `bubble` are those of the busiest rank.

    Attributes:
        compute: The seconds in which it computes, with recompute and the optimizer.
        exposed: The seconds in which it waits for collectives, by mesh axis.
        bubble: The seconds in which it waits for other stages of a pipeline.
        tokens: Those of the global batch.
        model_flops: The FLOPs that the step needs on all ranks together, without what is recomputed.
        peak_flops: The FLOP/s of all ranks together.
    """

    compute: float
    exposed: Mapping[str, float]
    bubble: float
    tokens: int
    model_flops: float
    peak_flops: float
    make_timeline: Callable[[], tuple[Span, ...]] = field(default=tuple, compare=False)

    @property
    def seconds(self) -> float:
        """The whole step."""
        return self.compute + sum(self.exposed.values()) + self.bubble

    @property
    def tokens_per_second(self) -> float:
        """Of all ranks together."""
        return self.tokens / self.seconds

    @property
    def utilisation(self) -> float:
        """The share of the hardware's peak FLOP/s that goes into the model: its MFU."""
        return self.model_flops / self.peak_flops / self.seconds

    @property
    def parts(self) -> dict[str, float]:
        """Compute, the wait along each axis, and the bubble. They add up to the step."""
        waits = {f"{axis} communication": seconds for axis, seconds in self.exposed.items()}
        return {"compute": self.compute, **waits, "bubble": self.bubble}

    @cached_property
    def timeline(self) -> tuple[Span, ...]:
        """A span for each block and each collective beside it; under a pipeline, for each microbatch."""
        return self.make_timeline()

    def to_frame(self) -> pd.DataFrame:
        """The timeline, one row a span."""
        import pandas as pd

        return pd.DataFrame(list(self.timeline), columns=list(Span._fields))

    def __repr__(self) -> str:
        head = (
            f"A step takes about {format_seconds(self.seconds)}: {self.tokens_per_second:,.0f} tokens/s, "
            f"{self.utilisation:.0%} utilisation"
        )
        parts = {name: seconds for name, seconds in self.parts.items() if seconds}
        width = max(map(len, parts), default=0)
        return "\n".join([head, *(f"  {n:<{width}}{format_seconds(s):>10}" for n, s in parts.items())])
