"""The ranks' output, and how it is folded into one text."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from parakit.cluster.protocol.messages import Output
from parakit.geometry.text import format_ranks


class Folded(NamedTuple):
    """One output, and the ranks that made it."""

    ranks: tuple[int, ...]
    output: Output

    @property
    def label(self) -> str:
        return f"[{format_ranks(self.ranks)}]"

    def lines(self) -> str:
        """The plain text, with the label on each line."""
        label = self.label
        return "".join(f"{label} {line}".rstrip(" ") + "\n" for line in self.output.text.split("\n"))


class Transcript:
    """What each rank has shown in one cell. The hub's thread adds to it, and another reads it."""

    def __init__(self) -> None:
        self.outputs: dict[int, list[Output]] = defaultdict(list)
        self.bars: dict[int, list[str]] = {}
        self.version = 0

    def add(self, rank: int, outputs: list[Output], bars: list[str]) -> None:
        self.outputs[rank] += outputs
        self.bars[rank] = bars
        self.version += 1

    def snapshot(self, last: int = 0) -> dict[int, list[Output]]:
        """Each rank's outputs so far: all of them, or the `last` few."""
        return {rank: outputs[-last:] for rank, outputs in dict(self.outputs).items()}


def visible(outputs: Sequence[Output]) -> list[Output]:
    """What remains of one rank's outputs after its own `clear_output` and `update_display` calls."""
    kept: list[Output] = []
    places: dict[str, int] = {}
    for output in outputs:
        if output.kind == "clear":
            kept, places = [], {}
        elif output.display_id in places:
            kept[places[output.display_id]] = output
        else:
            if output.display_id:
                places[output.display_id] = len(kept)
            kept.append(output)
    return kept


def fold(outputs: Mapping[int, Sequence[Output]]) -> list[Folded]:
    """One sequence that keeps each rank's order and shows once what several ranks show alike.

    Lower ranks come first. It depends on the outputs alone, never on when they arrived.
    """
    queues = {rank: deque((_key(each), each) for each in outputs[rank]) for rank in sorted(outputs)}
    left = {rank: Counter(key for key, _ in queue) for rank, queue in queues.items()}
    folded = []
    while heads := {rank: queue[0][0] for rank, queue in queues.items() if queue}:
        # An output waits for the ranks that will show it later, unless all wait for each other.
        ready = (
            key
            for key in heads.values()
            if all(head == key or not left[rank][key] for rank, head in heads.items())
        )
        chosen = next(ready, next(iter(heads.values())))
        ranks = tuple(rank for rank, head in heads.items() if head == chosen)
        folded.append(Folded(ranks, queues[ranks[0]][0][1]))
        for rank in ranks:
            queues[rank].popleft()
            left[rank][chosen] -= 1
    return folded


def _key(output: Output) -> tuple[str, str, str]:
    return output.kind, output.text, repr(output.data) if output.data else ""
