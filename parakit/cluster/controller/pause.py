"""How the ranks of a running cell come to pause after the same step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from parakit.cluster.protocol.debugging import PauseVerdict, PauseWanted


class Pause:
    """The step is the first that no rank can have passed. They pause there together, or none does."""

    def __init__(self, ranks: tuple[int, ...], send: Callable[[int, Any], None]) -> None:
        self.steps_so_far: dict[int, int] = {}
        self.arrived: dict[int, int] = {}  # the ranks that wait for a verdict, with their steps
        self._ranks, self._send, self._wanted = ranks, send, False

    def want(self, wanted: bool) -> None:
        if wanted != self._wanted:
            self._wanted, self.steps_so_far = wanted, {}
            for rank in self._ranks:
                self._send(rank, PauseWanted(wanted))

    def review(self, *, calls_are_open: bool) -> None:
        """A call that still lacks its partner would pair with one of the cells run during the pause."""
        if not self._wanted:
            self._answer(list(self.arrived), pause=False)
        elif len(self.steps_so_far) == len(self._ranks):
            target = max([1 + max(self.steps_so_far.values()), *self.arrived.values()])
            self._answer([rank for rank, step in self.arrived.items() if step < target], pause=False)
            if len(self.arrived) == len(self._ranks):
                self._answer(list(self.arrived), pause=not calls_are_open)

    def _answer(self, ranks: list[int], *, pause: bool) -> None:
        for rank in ranks:
            del self.arrived[rank]
            self._send(rank, PauseVerdict(pause))
