"""Keeps the referee's calls in step with ranks that release calls among themselves."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator

from parakit.cluster.protocol.collectives import Call, Lane


class Ledger:
    """The place of each reported call in its lane. What one member has passed, all have agreed to."""

    def __init__(self, waiting: Iterable[Call] = ()) -> None:
        self._passed: Counter[Lane] = Counter()
        self._next: Counter[tuple[Lane, int]] = Counter()
        self._waiting: dict[Lane, dict[int, deque[tuple[int, Call]]]] = defaultdict(
            lambda: defaultdict(deque)
        )
        for call in waiting:
            self.add(call)

    def note(self, rank: int, passed: dict[Lane, int]) -> None:
        for lane, count in passed.items():
            self._passed[lane] = max(self._passed[lane], count)
            self._next[lane, rank] = max(self._next[lane, rank], count)

    def add(self, call: Call) -> None:
        self._waiting[call.lane][call.rank].append((self._next[call.lane, call.rank], call))
        self._next[call.lane, call.rank] += 1

    def release(self, lane: Lane) -> None:
        """The referee itself has released the first meeting of a lane."""
        self._passed[lane] += 1
        for _ in self.overtaken([lane]):
            pass

    def overtaken(self, lanes: Iterable[Lane]) -> Iterator[Call]:
        """Takes out the calls that some member has passed, in their order."""
        for lane in lanes:
            for calls in self._waiting.get(lane, {}).values():
                while calls and calls[0][0] < self._passed[lane]:
                    yield calls.popleft()[1]
