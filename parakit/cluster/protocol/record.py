"""The collectives of a cell, as a plain value."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from parakit.geometry.text import format_bytes, format_count

if TYPE_CHECKING:
    import pandas as pd


class CollectiveEvent(NamedTuple):
    """One rank's part in one collective. Times are in seconds, and `start` counts from the cell's start.

    `wait` lasts until the last member arrives, and `transfer` from there to the end. `bytes` are those that
    this rank passes in (for a receive or a scatter, those that it gets).
    """

    rank: int
    operation: str
    axis: str
    bytes: int
    start: float
    wait: float
    transfer: float
    line: str
    completed: bool


@dataclass(frozen=True, repr=False)
class CollectiveRecord:
    """The collectives of one cell. `pk.show(record)` draws their timeline.

    A rank keeps its latest 10,000 events, and `dropped` counts the earlier ones of all ranks.

    >>> with pk.Cluster(2) as cluster:
    ...     cluster.execute("dist.all_reduce(torch.ones(250, device=device))")
    ...     cluster.collectives()
    <CollectiveRecord: 2 calls on 2 ranks>
    all_reduce on world: 2 calls, 2 kB
    """

    world_size: int
    duration: float = 0.0
    events: tuple[CollectiveEvent, ...] = ()
    dropped: int = 0

    def to_frame(self) -> pd.DataFrame:
        """One row for each call of each rank."""
        import pandas as pd

        return pd.DataFrame(list(self.events), columns=CollectiveEvent._fields)

    def summary(self) -> pd.DataFrame:
        """Calls, bytes and seconds, summed by operation, axis and rank."""
        grouped = self.to_frame().assign(calls=1).groupby(["operation", "axis", "rank"])
        return grouped[["calls", "bytes", "wait", "transfer"]].sum()

    def __repr__(self) -> str:
        calls = Counter((event.operation, event.axis) for event in self.events)
        sizes: Counter[tuple[str, str]] = Counter()
        for event in self.events:
            sizes[event.operation, event.axis] += event.bytes
        dropped = f", after {self.dropped:,} that were not kept" if self.dropped else ""
        counted = f"{format_count(len(self.events), 'call')} on {format_count(self.world_size, 'rank')}"
        rows = [
            f"{kind[0]} on {kind[1]}: {format_count(calls[kind], 'call')}, {format_bytes(sizes[kind])}"
            for kind in sorted(calls)
        ]
        return "\n".join([f"<CollectiveRecord: {counted}{dropped}>", *rows])
