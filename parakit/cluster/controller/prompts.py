"""The ranks that wait for the keyboard, and whose turn it is."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from parakit.cluster.protocol.debugging import LeftDebugger, Prompt, Typed

# A rank that steps keeps its turn this long. Its line may hold a collective, which needs the others to go on.
_STEP_SECONDS = 1.0
# Ranks that stop at about the same time are served in rank order.
_GATHERING_SECONDS = 0.5


class Prompts:
    """All its methods run on the hub's thread."""

    def __init__(self, send: Callable[[int, Any], None]) -> None:
        self.waiting: dict[int, Prompt] = {}
        self._send, self._closed = send, False
        self._turns: Counter[int] = Counter()
        self._holder: int | None = None
        self._held_until = self._gathered_at = 0.0

    @property
    def in_use(self) -> bool:
        """Whether the user is talking to a rank."""
        return self._holder in self.waiting or time.monotonic() < self._held_until

    def add(self, rank: int, prompt: Prompt) -> None:
        if not self.waiting:
            self._gathered_at = time.monotonic() + _GATHERING_SECONDS
        self.waiting[rank] = prompt
        if self._closed:
            self.close()

    def take(self, busy: set[int], *, stopping: bool) -> tuple[int, Prompt] | None:
        """The prompt to show now, if any. In a job that is stopping, no other rank gets a turn."""
        if not self.in_use:
            is_early = time.monotonic() < self._gathered_at and busy - self.waiting.keys()
            if stopping or is_early or not self.waiting:
                return None
            self._holder = min(self.waiting, key=lambda rank: (self._turns[rank], rank))
            self._turns[self._holder] += 1
        if self._holder is None or self._holder not in self.waiting:
            return None
        self._held_until = math.inf
        return self._holder, self.waiting[self._holder]

    def answer(self, rank: int, line: str | None) -> None:
        if prompt := self.waiting.pop(rank, None):
            self._send(rank, Typed(prompt.serial, line))
            if prompt.kind != "debugger":
                self._let_go(rank)

    def in_debugger(self) -> list[int]:
        return sorted(rank for rank, prompt in self.waiting.items() if prompt.kind == "debugger")

    def hand_to(self, rank: int) -> None:
        if rank in self.waiting:
            self._holder = rank

    def note_leaving(self, rank: int, left: LeftDebugger) -> None:
        if left.how != "step":
            self._let_go(rank)
        elif rank == self._holder:
            self._held_until = time.monotonic() + _STEP_SECONDS

    def drop(self, rank: int) -> None:
        """The rank has left the job, though one of its threads may still wait."""
        self.answer(rank, None)
        self._let_go(rank)

    def close(self) -> None:
        """Stops the ranks that wait now, and any that would later."""
        self._closed, self._holder, self._held_until = True, None, 0.0
        while self.waiting:
            rank, prompt = self.waiting.popitem()
            self._send(rank, Typed(prompt.serial, None, stop=True))

    def _let_go(self, rank: int) -> None:
        if rank == self._holder:
            self._holder, self._held_until = None, 0.0
