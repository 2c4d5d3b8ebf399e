"""The hub's part in collectives: it releases or cancels the ranks' calls, and serves their store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from parakit.cluster.controller.diagnosis import diagnose
from parakit.cluster.controller.job import Job
from parakit.cluster.controller.referee import Referee
from parakit.cluster.controller.store import KeyStore
from parakit.cluster.protocol.collectives import (
    Block,
    Broken,
    Call,
    Cancel,
    Go,
    Join,
    Lost,
    Renew,
    StoreReply,
    StoreRequest,
)
from parakit.cluster.protocol.messages import Exit
from parakit.cluster.protocol.requests import Settings

_ABANDONED = "The cell that set this thread to work has failed, so its collectives are cancelled."


class HubView(Protocol):
    """What this needs of the hub."""

    settings: Settings
    refusal: str | None
    deaths: dict[int, Exit]
    job: Job | None

    def send(self, rank: int, message: Any) -> None: ...


class Collectives:
    """Handles the messages of `protocol/collectives.py`. All its methods run on the hub's thread."""

    def __init__(self, hub: HubView, referee: Referee) -> None:
        self._hub, self._referee, self._store = hub, referee, KeyStore()
        self._renewals: Counter[tuple[int, ...]] = Counter()
        self._failed_cells: set[int] = set()
        self.handlers: dict[type, Callable[[int, Any], None]] = {
            Join: self._on_join,
            Block: self._on_block,
            Broken: self._on_broken,
            StoreRequest: self._on_store,
        }

    def tick(self) -> None:
        if found := diagnose(self._referee, (), background=True):
            self._cancel(found.calls, found.text)
        self._release(self._referee.any_ready())

    def abandon(self, cell: int) -> None:
        """A failed cell's threads may be on some ranks only, and would pair with a later cell's calls."""
        self._failed_cells.add(cell)
        pending = self._referee.pending(background=True)
        self._cancel([call for call in pending if call.cell == cell], _ABANDONED)

    def lose(self, rank: int, reason: str) -> None:
        self._cancel(self._referee.pending(background=True), reason)
        for other in range(self._hub.settings.world_size):
            self._hub.send(other, Lost(rank, reason))

    def _cancel(self, calls: list[Call], reason: str) -> None:
        for call in calls:
            self._referee.remove(call)
            self._hub.send(call.rank, Cancel(call.id, reason))

    def _release(self, calls: list[Call]) -> None:
        job = self._hub.job
        if calls and (all(each.background for each in calls) or not job or job.allows(calls)):
            partners = tuple(each.rank for each in calls)
            for each in calls:
                self._referee.remove(each)
                self._hub.send(each.rank, Go(each.id, partners))

    def _on_join(self, rank: int, join: Join) -> None:
        hub, call = self._hub, join.call
        # A background save holds values from before the fault, so it may finish.
        if hub.refusal and (hub.deaths or not call.background):
            hub.send(rank, Cancel(call.id, hub.refusal))
        elif call.cell in self._failed_cells:
            hub.send(rank, Cancel(call.id, _ABANDONED))
        else:
            self._release(self._referee.join(call, blocking=join.blocking))

    def _on_block(self, rank: int, block: Block) -> None:
        self._referee.block(rank, block.call_id)

    def _on_broken(self, rank: int, broken: Broken) -> None:
        if broken.generation == self._renewals[broken.members]:
            self._renewals[broken.members] += 1
            for member in broken.members:
                self._hub.send(member, Renew(broken.members, rank, broken.reason))

    def _on_store(self, rank: int, request: StoreRequest) -> None:
        def reply(value: Any) -> None:
            self._hub.send(rank, StoreReply(request.serial, value))

        self._store.serve(request.method, request.arguments, reply)
