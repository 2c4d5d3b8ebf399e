"""The hub's part in collectives: it looks on while the ranks agree, and takes over when they do not.

A call may be cancelled only if no member has released it. So whatever would cancel one first recalls the
ranks: each stops voting and says how its calls stand. When all have answered, the referee knows everything.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any, Protocol

from parakit.cluster.controller.diagnosis import diagnose
from parakit.cluster.controller.job import Job
from parakit.cluster.controller.ledger import Ledger
from parakit.cluster.controller.referee import Referee
from parakit.cluster.controller.store import KeyStore
from parakit.cluster.protocol.collectives import (
    ABANDONED,
    Address,
    Addresses,
    Broken,
    Call,
    Cancel,
    Go,
    Lost,
    Poll,
    Recall,
    Renew,
    Resume,
    Route,
    Spoiled,
    Standing,
    StoreReply,
    StoreRequest,
    Unheard,
)
from parakit.cluster.protocol.messages import Exit
from parakit.cluster.protocol.requests import Settings


class HubView(Protocol):
    """What this needs of the hub."""

    settings: Settings
    refusal: str | None
    may_save: bool
    deaths: dict[int, Exit]
    job: Job | None

    def send(self, rank: int, message: Any) -> None: ...
    def refuse(self, reason: str) -> None: ...


class Collectives:
    """Handles the messages of `protocol/collectives.py`. All its methods run on the hub's thread."""

    def __init__(self, hub: HubView, referee: Referee) -> None:
        self._hub, self._referee, self._store, self._ledger = hub, referee, KeyStore(), Ledger()
        self._everyone = range(hub.settings.world_size)
        self._addresses: dict[int, Address] = {}
        self._epoch, self._is_recalled = 0, True
        self._unanswered: set[int] = set()
        self._any_source_in: Job | None = None  # Only the referee can pair a receive from any rank.
        self._renewals: list[Renew] = []
        self._broken: set[Route] = set()
        self._unheard: dict[int, frozenset[int]] = {}
        self._failed_cells: set[int] = set()
        self._fatal: str | None = None  # why not even a background call can run
        self.handlers: dict[type, Callable[[int, Any], None]] = {
            Address: self._on_address,
            Standing: self._on_standing,
            Broken: self._on_broken,
            Spoiled: lambda rank, spoiled: self._give_up(f"On rank {rank}, {spoiled.reason}", {rank}),
            Unheard: self._on_unheard,
            StoreRequest: self._on_store,
        }

    def review(self, *, thorough: bool) -> None:
        """Does whatever is due. Only a thorough review, which takes longer, looks for deadlocks."""
        referee = self._referee
        if referee.knows_all:
            self._renew()
            for call in referee.pending():
                if reason := self._objection(call):
                    self._cancel([call], reason)
        self._release_ready()
        if self._must_decide():
            self._recall()
        if not thorough:
            return
        in_background = diagnose(referee, (), background=True)
        if in_background and referee.knows_all:
            self._cancel(in_background.calls, in_background.text)
        elif in_background or (self._hub.job and diagnose(referee, ())):
            self._recall()
        elif referee.knows_all and not self._must_decide() and len(self._addresses) == len(self._everyone):
            self._resume()

    def poll(self) -> None:
        if not self._is_recalled:
            for rank in self._referee.awaited():
                self._hub.send(rank, Poll())

    def abandon(self, cell: int) -> None:
        """A failed cell's threads may be on some ranks only, and would pair with a later cell's calls."""
        self._failed_cells.add(cell)
        self.review(thorough=False)

    def lose(self, rank: int, reason: str) -> None:
        self._fatal, self._hub.may_save = self._fatal or reason, False
        self._tell_all(Lost(rank, reason))
        self._recall()
        self._count_answer(rank)

    def _must_decide(self) -> bool:
        job = self._hub.job
        in_job = job is not None and (job.failed or job is self._any_source_in)
        pending = self._referee.pending()
        unvoted = any(call.partners is None or call.cell in self._failed_cells for call in pending)
        return bool(self._hub.refusal or self._renewals or in_job or unvoted)

    def _recall(self) -> None:
        if not self._is_recalled:
            self._is_recalled, self._unanswered = True, set(self._everyone) - self._hub.deaths.keys()
            self._tell_all(Recall())

    def _count_answer(self, rank: int) -> None:
        self._unanswered.discard(rank)
        self._referee.knows_all = not self._unanswered

    def _resume(self) -> None:
        self._epoch += 1
        self._is_recalled = self._referee.knows_all = False
        self._ledger = Ledger(self._referee.pending())
        self._tell_all(Resume(self._epoch, frozenset(self._failed_cells)))

    def _objection(self, call: Call) -> str | None:
        hub = self._hub
        if self._fatal:
            return self._fatal if call.background else hub.refusal
        # A background save holds values from before the fault, so it may finish.
        if hub.refusal and not call.background and not (call.saves and hub.may_save):
            return hub.refusal
        return ABANDONED if call.cell in self._failed_cells else None

    def _cancel(self, calls: list[Call], reason: str) -> None:
        for call in calls:
            self._referee.remove(call)
            self._hub.send(call.rank, Cancel(call.id, reason))

    def _release_ready(self) -> None:
        referee, job = self._referee, self._hub.job
        has_released = referee.knows_all or not (self._is_recalled or self._must_decide())
        while has_released:
            has_released = False
            for calls in referee.ready():
                if all(call.background for call in calls) or not job or job.allows(calls):
                    has_released = True
                    self._go(calls, tuple(call.rank for call in calls))
                    if not referee.knows_all:
                        self._ledger.release(calls[0].lane)

    def _go(self, calls: list[Call], partners: tuple[int, ...]) -> None:
        for call in calls:
            self._referee.remove(call)
            self._hub.send(call.rank, Go(call.id, partners))

    def _renew(self) -> None:
        """All partners have by now been given the same calls, so they fail the same ones."""
        while self._renewals:
            renew = self._renewals.pop(0)
            for partner in renew.broken.route.partners:
                self._hub.send(partner, renew)

    def _give_up(self, reason: str, at_fault: set[int]) -> None:
        if not self._fatal:
            self._fatal, self._hub.may_save = reason, False
            self._hub.refuse(reason)
            self._tell_all(Lost(None, reason))
            if job := self._hub.job:
                job.blame(reason, at_fault)

    def _tell_all(self, message: Any) -> None:
        for rank in self._everyone:
            self._hub.send(rank, message)

    def _on_address(self, rank: int, address: Address) -> None:
        self._addresses[rank] = address
        if len(self._addresses) == len(self._everyone):
            self._tell_all(
                Addresses([self._addresses[each] for each in self._everyone], secrets.randbits(64))
            )

    def _on_standing(self, rank: int, standing: Standing) -> None:
        referee = self._referee
        referee.made[rank] = standing.made
        for call in standing.calls:
            referee.add(call)
            if call.partners is None:
                self._any_source_in = self._hub.job
        if not referee.knows_all:
            passed = standing.passed if standing.epoch == self._epoch else {}
            self._ledger.note(rank, passed)
            for call in standing.calls:
                self._ledger.add(call)
            for call in self._ledger.overtaken({*passed, *(call.lane for call in standing.calls)}):
                self._go([call], call.partners or ())
        referee.block(rank, standing.blocked)
        if standing.recalled:
            self._count_answer(rank)

    def _on_broken(self, rank: int, broken: Broken) -> None:
        if broken.route not in self._broken:
            self._broken.add(broken.route)
            self._renewals.append(Renew(broken, rank))

    def _on_unheard(self, rank: int, unheard: Unheard) -> None:
        # A rank that is merely stuck in a long call says nothing, here either.
        self._unheard[rank] = unheard.ranks
        for other in unheard.ranks:
            if rank in self._unheard.get(other, ()):
                first, second = sorted((rank, other))
                self._give_up(
                    f"Ranks {first} and {second} both reach the notebook, but no longer each other: the link "
                    f"between {self._addresses[first].host} and {self._addresses[second].host} is cut.",
                    {rank, other},
                )

    def _on_store(self, rank: int, request: StoreRequest) -> None:
        def reply(value: Any) -> None:
            self._hub.send(rank, StoreReply(request.serial, value))

        self._store.serve(request.method, request.arguments, reply)
