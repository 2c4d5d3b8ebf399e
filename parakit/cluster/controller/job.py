"""One piece of work on some ranks, and how it is brought to an end after a fault."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from parakit.cluster.controller.diagnosis import diagnose
from parakit.cluster.controller.pause import Pause
from parakit.cluster.controller.prompts import Prompts
from parakit.cluster.controller.referee import Referee
from parakit.cluster.display.transcript import Transcript
from parakit.cluster.protocol.collectives import Call, Cancel
from parakit.cluster.protocol.messages import Failure, GateAnswer, Interrupt, Outcome

# After a fault the other ranks get this long to reach a collective, where they stop cleanly.
_GRACE_SECONDS = 1.0
_SIGNAL_AGAIN_SECONDS = 1.0
# How long a rank may hold its optimizer step for slower ones. Only the chance to recover depends on it.
_GATE_SECONDS = 10.0
# With a rank dead, or no guard to free them, the others are not waited for any longer than this.
_DEATH_SECONDS = 0.4
_UNGUARDED_SECONDS = 1.5


class Job:
    """Follows the ranks through one request. All its methods run on the hub's thread."""

    def __init__(
        self,
        ranks: tuple[int, ...],
        transcript: Transcript,
        referee: Referee,
        send: Callable[[int, Any], None],
        *,
        guarded: bool,
    ) -> None:
        self.ranks, self.transcript = ranks, transcript
        self.outcomes: dict[int, Outcome] = {}
        self.places: dict[int, str] = {}
        self.diagnosis: str | None = None
        self.at_fault: set[int] = set()
        self.interrupts = 0
        self.done = asyncio.Event()
        self.prompts, self.pause = Prompts(send), Pause(ranks, send)
        self._referee, self._send, self._guarded = referee, send, guarded
        self._released_before = referee.released()
        self._level: int | None = None
        self._stop_at: float | None = None
        self._give_up_at = self._signal_at = self._gate_at = self._troubled_at = float("inf")
        self._halted = False
        referee.running = set(ranks)

    @property
    def failed(self) -> bool:
        return self._stop_at is not None or any(outcome.stopped for outcome in self.outcomes.values())

    @property
    def root_causes(self) -> dict[int, Failure]:
        """The failures that do not follow from another."""
        return {
            rank: each.failure for rank, each in self.outcomes.items() if each.failure and not each.stopped
        }

    @property
    def broke_a_pass(self) -> bool:
        """Whether the fault itself was in a forward or a backward."""
        return any(self.outcomes[rank].phase for rank in self.root_causes or self.outcomes)

    @property
    def communicated(self) -> bool:
        return bool(self._released())

    def _released(self) -> Counter[int]:
        return self._referee.released() - self._released_before

    def allows(self, calls: list[Call]) -> bool:
        """Whether a complete collective may run. A stopping job lets the ranks draw level, and no more."""
        if self._stop_at is None:
            return True
        released = self._released()
        if self._level is None:
            self._level = max(released.values(), default=0)
        return all(released[call.rank] < self._level for call in calls)

    def blame(self, diagnosis: str, ranks: set[int]) -> None:
        """Stops the job for a fault that is no rank's exception."""
        self.diagnosis, self.at_fault = diagnosis, ranks
        self.stop(0)

    def finish(self, rank: int, outcome: Outcome) -> None:
        self.outcomes[rank] = outcome
        self.leave(rank)
        if outcome.failure:
            self.stop(_GRACE_SECONDS, patience=None if self._guarded else _UNGUARDED_SECONDS)

    def leave(self, rank: int) -> None:
        self._referee.running.discard(rank)
        self._referee.gated.discard(rank)
        self._referee.block(rank, None)
        self.prompts.drop(rank)
        self.pause.want(False)

    def lose(self, rank: int) -> None:
        self.leave(rank)
        self.prompts.close()
        self.stop(0, patience=_DEATH_SECONDS)

    def hold_step(self, rank: int) -> None:
        """Keeps a rank from stepping until it is known that no other has failed on its way to that step."""
        if not self._referee.gated:
            self._gate_at = time.monotonic() + _GATE_SECONDS
        self._referee.gated.add(rank)

    def interrupt(self) -> None:
        """The first lets an optimizer step end. A further one does not."""
        self.interrupts += 1
        self.prompts.close()
        gently = self.interrupts == 1 and self.communicated
        self.stop(_GRACE_SECONDS if gently else 0, patience=None if self._guarded else _UNGUARDED_SECONDS)
        if self.interrupts > 1:
            self._signal_at = 0

    def stop(self, grace: float, *, patience: float | None = None) -> None:
        now = time.monotonic()
        self.pause.want(False)
        self._stop_at = min(self._stop_at or float("inf"), now + grace)
        if patience is not None:
            self._give_up_at = min(self._give_up_at, now + patience)

    def review(self) -> None:
        """Does whatever is due. It is called after each change, and on a timer."""
        referee, now = self._referee, time.monotonic()
        self.pause.review(calls_are_open=bool(self.pause.arrived and referee.pending(background=False)))
        if self._stop_at is None and referee.knows_all:
            self._look_for_trouble(now)
        if self.prompts.waiting or self.prompts.in_use:  # The user's time is not a rank's slowness.
            self._gate_at = max(self._gate_at, now + _GATE_SECONDS)
        if self._stop_at is not None and self.prompts.in_use:  # A fault elsewhere waits for the user.
            self._give_up_at = max(self._give_up_at, now + _UNGUARDED_SECONDS)
            return
        are_still = referee.knows_all and not referee.busy
        if self._stop_at is not None and (self._halted or now >= self._stop_at or are_still):
            self._halt(now)
        elif self._stop_at is None and self._may_open_gates(now):
            self._answer_gates(True)
        has_open_calls = referee.pending(background=False) if self._stop_at is None else not referee.knows_all
        if (not referee.running and not has_open_calls) or now >= self._give_up_at:
            self.done.set()

    def _may_open_gates(self, now: float) -> bool:
        referee = self._referee
        if not referee.gated or (referee.busy and now < self._gate_at):
            return False
        # Ranks that wait may be in a mismatch, which is judged once they have been recalled.
        return referee.knows_all or not diagnose(referee, self.ranks)

    def _look_for_trouble(self, now: float) -> None:
        found = diagnose(self._referee, self.ranks)
        if found is None:
            self._troubled_at = float("inf")
            return
        # Ranks that are still on their way belong in the report, so give them a moment.
        self._troubled_at = min(self._troubled_at, now)
        if not self._referee.busy or now >= self._troubled_at + _GRACE_SECONDS:
            self.blame(found.text, {call.rank for call in found.calls})

    def _halt(self, now: float) -> None:
        referee = self._referee
        if not self._halted:
            self._halted, self._level, self._signal_at = True, 0, now + _SIGNAL_AGAIN_SECONDS
            self.prompts.close()
            self._signal(referee.busy)
        elif now >= self._signal_at:  # Some code swallows the first.
            self._signal_at = now + _SIGNAL_AGAIN_SECONDS
            self._signal(referee.running)
        self._answer_gates(False)
        for call in referee.pending(background=False) if referee.knows_all else ():
            referee.remove(call)
            self._send(call.rank, Cancel(call.id, None))

    def _signal(self, ranks: set[int]) -> None:
        for rank in ranks:
            self._send(rank, Interrupt(self.interrupts))

    def _answer_gates(self, may_step: bool) -> None:
        while self._referee.gated:
            self._send(self._referee.gated.pop(), GateAnswer(may_step))
