"""The notebook's side of one set of ranks: it hears them all, on a thread that no interrupt reaches."""

from __future__ import annotations

import asyncio
import functools
import os
import socket
import threading
from collections import Counter
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

from parakit.cluster.controller.diagnosis import ClusterStatus, diagnose, status_of
from parakit.cluster.controller.job import Job
from parakit.cluster.controller.referee import Referee
from parakit.cluster.controller.store import KeyStore
from parakit.cluster.notebook.transcript import Transcript
from parakit.cluster.protocol.messages import Call, Outcome, Output, Settings
from parakit.cluster.protocol.wire import Keys, Peer

Value = TypeVar("Value")
_TICK_SECONDS = 0.1
_KEEPER_SECONDS = 5.0
_ABANDONED = "The cell that set this thread to work has failed, so its collectives are cancelled."


class Connections(NamedTuple):
    """The sockets to a rank and to its keeper, the parent that reports its end and can bring it about."""

    rank: tuple[socket.socket, Keys | None]
    keeper: tuple[socket.socket, Keys | None]


class Launcher(Protocol):
    """A source of fresh ranks."""

    def check(self, world_size: int) -> None: ...
    def settings(self, wanted: Settings) -> Settings: ...
    async def launch(self, world_size: int) -> list[Connections]: ...
    def last_words(self) -> str: ...
    def close(self) -> None: ...


class Death(NamedTuple):
    cause: str
    last_words: str = ""


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="parakit-hub", daemon=True).start()
    return loop


if hasattr(os, "fork"):  # A fork has none of its parent's threads.
    os.register_at_fork(after_in_child=_loop.cache_clear)


def on_hub(work: Coroutine[Any, Any, Value]) -> Future[Value]:
    """Runs a coroutine on the thread that all hubs share."""
    return asyncio.run_coroutine_threadsafe(work, _loop())


class Hub:
    """Routes the ranks' messages to the referee, the store and the current job."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.refusal: str | None = None  # why collectives are refused until a restart
        self.deaths: dict[int, Death] = {}
        self.unresponsive: set[int] = set()
        self.job: Job | None = None
        self._referee, self._store = Referee(), KeyStore()
        self._ranks: list[Peer] = []
        self._keepers: list[Peer] = []
        self._ended: list[asyncio.Event] = []
        self._renewals: Counter[tuple[int, ...]] = Counter()
        self._cell, self._failed_cells = 0, set[int]()
        self._closed = False

    async def connect(self, connections: list[Connections]) -> None:
        loop = asyncio.get_running_loop()
        for rank, both in enumerate(connections):
            self._ended.append(asyncio.Event())
            for peers, (sock, keys), on_loss in (
                (self._ranks, both.rank, functools.partial(self._on_silence, rank)),
                (self._keepers, both.keeper, functools.partial(self._on_exit, rank, "was lost")),
            ):
                peer = Peer(keys, functools.partial(self._dispatch, rank), on_loss)
                await loop.create_connection(lambda peer=peer: peer, sock=sock)  # type: ignore[misc]
                peers.append(peer)
        self._tick()

    async def run(self, ranks: tuple[int, ...], transcript: Transcript, *request: Any) -> Job:
        """Has these ranks carry out a request, and returns when they have finished or been stopped."""
        job = self.job = Job(ranks, transcript, self._referee, self._send, guarded=self.settings.guard)
        self._cell += 1
        try:
            for rank in ranks:
                self._send(rank, "run", rank, self._cell, *request)
            for rank in self.deaths.keys() & ranks:
                job.lose(rank)
            job.review()
            await job.done.wait()
            self.unresponsive |= self._referee.running
            if job.failed:
                self._abandon_threads()
            return job
        finally:
            for rank in ranks:
                job.leave(rank)
            self.job = None

    async def interrupt(self) -> None:
        if self.job:
            self.job.interrupt()
            self.job.review()

    async def status(self) -> ClusterStatus:
        known = dict.fromkeys(range(self.settings.world_size), "idle")
        if self.job:
            known |= dict.fromkeys(self.job.outcomes, "finished")
            known |= {rank: f"running{self.job.places.get(rank, '')}" for rank in self._referee.running}
        known |= dict.fromkeys(self.unresponsive, "does not respond")
        known |= {rank: death.cause for rank, death in self.deaths.items()}
        return status_of(self._referee, known, self.refusal)

    async def close(self) -> None:
        """Has the keepers end the ranks, and waits until they have."""
        self._closed = True
        for keeper in self._keepers:
            keeper.hang_up()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(ended.wait() for ended in self._ended)), 10)
        for peer in self._ranks + self._keepers:
            peer.close()

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or f"{reason} Collectives are refused until you call cluster.restart()."

    def _abandon_threads(self) -> None:
        """A failed cell's threads may be on some ranks only, and would pair with a later cell's calls."""
        self._failed_cells.add(self._cell)
        pending = self._referee.pending(background=True)
        self._cancel([call for call in pending if call.cell == self._cell], _ABANDONED)

    def _send(self, rank: int, *message: Any) -> None:
        self._ranks[rank].send(*message)

    def _dispatch(self, rank: int, kind: str, *arguments: Any) -> None:
        getattr(self, f"_on_{kind}")(rank, *arguments)
        if self.job and not self._referee.busy:
            self.job.review()

    def _tick(self) -> None:
        if self._closed:
            return
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        if self.job:
            self.job.review()
        if found := diagnose(self._referee, (), background=True):
            self._cancel(found.calls, found.text)
        self._release(self._referee.any_ready())

    def _cancel(self, calls: list[Call], reason: str) -> None:
        for call in calls:
            self._referee.remove(call)
            self._send(call.rank, "cancel", call.id, reason)

    def _job_of(self, rank: int) -> Job | None:
        return self.job if rank in self._referee.running else None

    def _on_join(self, rank: int, call: Call, blocking: bool) -> None:
        # A background save holds values from before the fault, so it may finish.
        if self.refusal and (self.deaths or not call.background):
            self._send(rank, "cancel", call.id, self.refusal)
        elif call.cell in self._failed_cells:
            self._send(rank, "cancel", call.id, _ABANDONED)
        else:
            self._release(self._referee.join(call, blocking=blocking))

    def _release(self, calls: list[Call]) -> None:
        if calls and (all(each.background for each in calls) or not self.job or self.job.allows(calls)):
            partners = tuple(each.rank for each in calls)
            for each in calls:
                self._referee.remove(each)
                self._send(each.rank, "go", each.id, partners)

    def _on_block(self, rank: int, call_id: int | None) -> None:
        self._referee.block(rank, call_id)

    def _on_gate(self, rank: int) -> None:
        if job := self._job_of(rank):
            job.hold_step(rank)
        else:
            self._send(rank, "step", False)

    def _on_broken(self, rank: int, members: tuple[int, ...], generation: int, reason: str) -> None:
        """The backend itself failed on one member, and may have left the others stuck in it."""
        if generation == self._renewals[members]:
            self._renewals[members] += 1
            for member in members:
                self._send(member, "renew", members, rank, reason)

    def _on_store(self, rank: int, request: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._store.serve(method, arguments, functools.partial(self._send, rank, "stored", request))

    def _on_output(self, rank: int, outputs: list[Output], bars: list[str]) -> None:
        if job := self._job_of(rank):
            job.transcript.add(rank, outputs, bars)

    def _on_activity(self, rank: int, line: str | None, threaded: bool) -> None:
        (self._referee.threaded.add if threaded else self._referee.threaded.discard)(rank)
        if job := self._job_of(rank):
            job.places[rank] = f" {line}" if line else ""

    def _on_finished(self, rank: int, outcome: Outcome) -> None:
        if job := self._job_of(rank):
            job.finish(rank, outcome)
        self.unresponsive.discard(rank)

    def _on_silence(self, rank: int) -> None:
        """The rank's own connection has ended. Its keeper should be about to say why."""
        asyncio.get_running_loop().call_later(_KEEPER_SECONDS, self._on_exit, rank, "was lost")

    def _on_exit(self, rank: int, cause: str, last_words: str = "") -> None:
        self._ended[rank].set()
        if rank in self.deaths:
            return
        self.deaths[rank] = Death(cause, last_words)
        self.unresponsive.discard(rank)
        self.refusal = None  # This reason outranks any earlier one.
        self.refuse(f"Rank {min(self.deaths)} {self.deaths[min(self.deaths)].cause}.")
        self._cancel(self._referee.pending(background=True), f"Rank {rank} {cause}.")
        for other in range(len(self._ranks)):
            self._send(other, "lost", rank, f"Rank {rank} {cause}.")
        if self.job and rank in self.job.ranks:
            self.job.lose(rank)
            self.job.review()
