"""A rank's calls that wait for partners: it votes on them, and tells the referee of those that linger."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from parakit.cluster.protocol.collectives import (
    ABANDONED,
    Addresses,
    Call,
    Cancel,
    Go,
    Lane,
    Poll,
    Recall,
    Resume,
    Standing,
    Unheard,
)
from parakit.cluster.rank.collectives import neighbours
from parakit.cluster.rank.collectives.ballots import Round, lane_number, rounds_of
from parakit.cluster.rank.collectives.neighbours import Neighbours
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.threads import start_thread

# How long a call waits before the referee is told. Nothing is decided by it.
_PATIENCE_SECONDS = 0.01


@dataclass(slots=True)
class _Waiting:
    call: Call
    key: Lane
    lane: int  # the key as a number
    since: float
    place: int = 0
    rounds: tuple[Round, ...] | None = None  # None if it has not voted
    round: int = 0


class Meetings:
    """Calls `release` for each call that all its members have made alike, in the order of its lane."""

    def __init__(
        self,
        link: Link,
        lock: threading.RLock,
        release: Callable[[int, tuple[int, ...]], None],
        cancel: Callable[[int, str | None], None],
    ) -> None:
        self._link, self._lock, self._release, self._cancel = link, lock, release, cancel
        self._waiting: dict[int, _Waiting] = {}
        self._lanes: dict[int, deque[_Waiting]] = defaultdict(deque)
        self._passed: Counter[int] = Counter()
        self._votes: dict[tuple[int, int, int], dict[tuple[int, int], int]] = defaultdict(dict)
        self._epoch, self._is_recalled, self._is_voting = 0, True, False
        self._failed_cells: frozenset[int] = frozenset()
        self._reading, self._wanted = threading.Lock(), threading.Event()
        # What the referee has yet to hear.
        self._untold: dict[int, _Waiting] = {}
        self._untold_passes: dict[Lane, int] = {}
        self._blocked: int | None = None
        self._made, self._cell_has_passed = 0, False
        self._told: tuple[int | None, int] = (None, 0)  # `_blocked` and `_made`, as it knows them
        link.on(Go, self._on_go)
        link.on(Cancel, self._on_cancel)
        link.on(Poll, lambda _: self.report())
        link.on(Recall, self._on_recall)
        link.on(Resume, self._on_resume)

    def open(self, rank: int, *, one_host: bool) -> None:
        """Offers the other ranks a way to this one. Until all have, the referee releases every call."""
        self._neighbours = Neighbours(rank, one_host=one_host)
        self._link.on(Addresses, self._neighbours.meet)
        self._link.send(self._neighbours.address)
        start_thread("votes", self._listen)

    def begin_cell(self) -> None:
        self._cell_has_passed = False

    def enter(self, call: Call, *, blocking: bool) -> None:
        """Takes a call. A blocking one is waited for a little, since a thread that is woken comes late."""
        with self._lock:
            if call.cell in self._failed_cells:
                self._cancel(call.id, ABANDONED)
                return
            waiting = _Waiting(call, key := call.lane, lane_number(key), time.monotonic())
            self._waiting[call.id] = self._untold[call.id] = waiting
            self._made += not call.background
            if blocking and not call.background:
                self._blocked = call.id
            is_patient = self._line_up(waiting)
            if self._is_voting and call.id in self._waiting:
                self._read()
            if call.id in self._waiting and not is_patient:
                self.report()
        if blocking and is_patient and call.id in self._waiting and self._reading.acquire(blocking=False):
            try:
                while call.id in self._untold:
                    self._attend()
            finally:
                self._reading.release()
        if self._waiting and self._is_voting:
            self._wanted.set()

    def block(self, call_id: int | None) -> None:
        """Notes the call that the cell waits for, or with None that it has given up waiting."""
        with self._lock:
            self._blocked = call_id if call_id in self._waiting else None
            if call_id not in self._untold and self._blocked != self._told[0]:
                self.report()

    def report(self, *, recalled: bool = False) -> None:
        """Tells the referee all that has changed."""
        with self._lock:
            now = (self._blocked, self._made)
            if self._untold or self._untold_passes or now != self._told or recalled:
                calls = [each.call for each in self._untold.values()]
                self._link.send(Standing(self._epoch, self._untold_passes, calls, *now, recalled))
                self._untold, self._untold_passes, self._told = {}, {}, now

    def _line_up(self, waiting: _Waiting) -> bool:
        """Gives a call its place and votes on it. Returns whether the partners' votes can be expected."""
        lane = self._lanes[waiting.lane]
        waiting.place = self._passed[waiting.lane] + len(lane)
        lane.append(waiting)
        call, partners = waiting.call, waiting.key[1]
        # After a receive from any rank, the places of later ones are not known.
        self._is_voting &= partners is not None
        waiting.rounds = rounds_of(call.signature, partners, call.rank) if self._is_voting else None
        waiting.round = 0
        if waiting.rounds is None:
            return False
        self._vote(waiting)
        self._advance(waiting)
        return self._neighbours.heard.issuperset(rank for each in waiting.rounds for rank in each.expected)

    def _vote(self, waiting: _Waiting) -> None:
        if waiting.rounds and waiting.round < len(waiting.rounds):
            about = (waiting.call.rank, self._epoch, waiting.lane, waiting.place, waiting.round)
            for rank, digest in waiting.rounds[waiting.round].sent.items():
                self._neighbours.send(rank, (*about, digest))

    def _advance(self, waiting: _Waiting) -> None:
        """Goes through the rounds whose votes are in, and releases what is agreed."""
        if waiting.rounds is None or not self._is_voting:
            return
        votes = self._votes.get((self._epoch, waiting.lane, waiting.place), {})
        while waiting.round < len(waiting.rounds):
            for rank, digest in waiting.rounds[waiting.round].expected.items():
                if votes.get((waiting.round, rank)) != digest:
                    return
            waiting.round += 1
            self._vote(waiting)
        lane = self._lanes[waiting.lane]
        while lane and (first := lane[0]).rounds is not None and first.round == len(first.rounds):
            must_tell = first.call.id not in self._untold or not self._cell_has_passed
            self._pass(first, first.key[1] or ())
            if must_tell:
                self._cell_has_passed = True
                self.report()

    def _pass(self, waiting: _Waiting, partners: tuple[int, ...]) -> None:
        self._remove(waiting)
        if not self._is_recalled:
            self._passed[waiting.lane] = self._untold_passes[waiting.key] = waiting.place + 1
        self._release(waiting.call.id, partners)

    def _remove(self, waiting: _Waiting) -> None:
        del self._waiting[waiting.call.id]
        self._untold.pop(waiting.call.id, None)
        self._lanes[waiting.lane].remove(waiting)
        self._votes.pop((self._epoch, waiting.lane, waiting.place), None)
        if self._blocked == waiting.call.id:
            self._blocked = None

    def _read(self) -> None:
        while vote := self._neighbours.receive():
            sender, epoch, lane, place, step, digest = vote
            position = place - self._passed[lane]
            if epoch > self._epoch or (epoch == self._epoch and position >= 0 and epoch):
                self._votes[epoch, lane, place][step, sender] = digest
                if epoch == self._epoch and position < len(self._lanes[lane]):
                    self._advance(self._lanes[lane][position])

    def _attend(self) -> None:
        """Waits for votes, but not past the time at which the referee is due to hear of a call."""
        with self._lock:
            seconds = self._until_due()
        self._neighbours.wait(seconds)
        with self._lock:
            self._read()
            if self._until_due() <= 0:
                self.report()

    def _until_due(self) -> float:
        oldest = next(iter(self._untold.values()), None)
        return _PATIENCE_SECONDS - (time.monotonic() - oldest.since if oldest else 0)

    def _listen(self) -> None:
        unheard: frozenset[int] = frozenset()
        next_beat = 0.0
        while True:
            self._wanted.clear()
            if self._waiting and self._is_voting:
                with self._reading:
                    self._attend()
            else:
                self._wanted.wait(next_beat - time.monotonic())
            if time.monotonic() >= next_beat and self._epoch:
                with self._lock:
                    self._read()
                    before, unheard = unheard, self._neighbours.beat()
                if unheard != before:
                    self._link.send(Unheard(unheard))
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + neighbours.BEAT_SECONDS

    def _on_go(self, go: Go) -> None:
        with self._lock:
            if waiting := self._waiting.get(go.call_id):  # The votes may have come first.
                self._pass(waiting, go.partners)
                if lane := self._lanes[waiting.lane]:
                    self._advance(lane[0])

    def _on_cancel(self, cancel: Cancel) -> None:
        with self._lock:
            self._remove(self._waiting[cancel.call_id])
            self._cancel(*cancel)

    def _on_recall(self, _: Recall) -> None:
        with self._lock:
            self._is_recalled, self._is_voting = True, False
            self.report(recalled=True)

    def _on_resume(self, resume: Resume) -> None:
        with self._lock:
            self._epoch, self._failed_cells = resume
            self._is_recalled, self._is_voting = False, True
            self._lanes.clear()
            self._passed.clear()
            for key in [key for key in self._votes if key[0] < self._epoch]:
                del self._votes[key]
            for waiting in list(self._waiting.values()):
                # A failed cell's call that was on its way to the referee must not get a vote.
                self._is_voting &= waiting.call.cell not in self._failed_cells
                self._line_up(waiting)
        self._wanted.set()
