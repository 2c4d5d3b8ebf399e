"""The notebook's side of one set of ranks: it hears them all, on a thread that no interrupt reaches."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from parakit.cluster.controller.collectives import Collectives
from parakit.cluster.controller.diagnosis import ClusterStatus, status_of
from parakit.cluster.controller.job import Job
from parakit.cluster.controller.probes import Probes
from parakit.cluster.controller.referee import Referee
from parakit.cluster.display.metrics import Metrics
from parakit.cluster.display.transcript import Transcript
from parakit.cluster.launching.launcher import Connections
from parakit.cluster.protocol.debugging import (
    AtStepEnd,
    LeftDebugger,
    Logged,
    PauseVerdict,
    ProbeAnswer,
    Prompt,
    StepsSoFar,
    Typed,
)
from parakit.cluster.protocol.messages import Activity, Exit, Gate, GateAnswer, Outcome, Shown
from parakit.cluster.protocol.requests import Request, Run, Settings
from parakit.cluster.protocol.wire import Peer

Value = TypeVar("Value")
_TICK_SECONDS = 0.1
_KEEPER_SECONDS = 5.0
_LOST = Exit("was lost")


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


def call_on_hub(function: Callable[..., Value], *args: Any) -> Value:
    async def call() -> Value:
        return function(*args)

    return on_hub(call()).result()


def is_on_hub() -> bool:
    try:
        return asyncio.get_running_loop() is _loop()
    except RuntimeError:
        return False


class Hub:
    """Routes each message of the ranks to the part that handles it."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings, self.probes = settings, Probes(self.send)
        self.paused: dict[int, int] = {}  # the ranks whose cell waits to be resumed, and after which step
        self.refusal: str | None = None  # why collectives are refused until a restart
        self.may_save = True  # in spite of a refusal, since the state is sound
        self.deaths: dict[int, Exit] = {}
        self.unresponsive: set[int] = set()
        self.job: Job | None = None
        self._referee = Referee()
        self._collectives = Collectives(self, self._referee)
        self._ranks: list[Peer] = []
        self._keepers: list[Peer] = []
        self._ended: list[asyncio.Event] = []
        self._cell = 0
        self._handlers: dict[type, Callable[[int, Any], None]] = {
            Shown: self._on_shown,
            Activity: self._on_activity,
            Gate: self._on_gate,
            Outcome: self._on_outcome,
            Exit: self._on_exit,
            Prompt: self._on_prompt,
            LeftDebugger: self._on_left_debugger,
            StepsSoFar: self._on_steps_so_far,
            AtStepEnd: self._on_step_end,
            ProbeAnswer: self.probes.on_answer,
            Logged: lambda rank, logged: metrics.add(rank, logged.rows),
            **self._collectives.handlers,
        }
        self._closed = False

    async def connect(self, connections: list[Connections]) -> None:
        loop = asyncio.get_running_loop()
        for rank, both in enumerate(connections):
            self._ended.append(asyncio.Event())
            for peers, (sock, keys), on_loss in (
                (self._ranks, both.rank, functools.partial(self._on_silence, rank)),
                (self._keepers, both.keeper, functools.partial(self._on_exit, rank, _LOST)),
            ):
                peer = Peer(keys, functools.partial(self._dispatch, rank), on_loss)
                await loop.create_connection(lambda peer=peer: peer, sock=sock)  # type: ignore[misc]
                peers.append(peer)
        self._tick()

    async def run(self, ranks: tuple[int, ...], transcript: Transcript, request: Request) -> Job:
        """Has these ranks carry out a request, and returns when they have finished or been stopped."""
        job = self.job = Job(ranks, transcript, self._referee, self.send, guarded=self.settings.guard)
        self._cell += 1
        try:
            self._collectives.review(thorough=True)
            for rank in ranks:
                self.send(rank, Run(rank, self._cell, request))
            for rank in self.deaths.keys() & ranks:
                job.lose(rank)
            self._review()
            await job.done.wait()
            self.unresponsive |= self._referee.running
            if job.failed:
                self._collectives.abandon(self._cell)
            return job
        finally:
            for rank in ranks:
                job.leave(rank)
            self.job = None

    async def interrupt(self) -> None:
        if self.job:
            self.job.interrupt()
            self._review()

    async def take_prompt(self, transcript: Transcript) -> tuple[int, Prompt] | None:
        """The prompt to show now, if any. The output that follows it goes into this transcript."""
        job = self.job
        if job and (found := job.prompts.take(self._referee.busy, stopping=job.failed)):
            job.transcript = transcript
            return found
        return None

    async def status(self) -> ClusterStatus:
        known = dict.fromkeys(range(self.settings.world_size), "idle")
        known |= {rank: f"paused after step {step}" for rank, step in self.paused.items()}
        if self.job:
            known |= dict.fromkeys(self.job.outcomes, "finished")
            known |= {rank: f"running{self.job.places.get(rank, '')}" for rank in self._referee.running}
            for rank, prompt in self.job.prompts.waiting.items():
                doing = "stopped in the debugger" if prompt.kind == "debugger" else "waiting for input"
                known[rank] = f"{doing}{self.job.places.get(rank, '')} (cluster.wait() shows the prompt)"
            known |= {
                rank: f"ready to pause after step {step}" for rank, step in self.job.pause.arrived.items()
            }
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

    @property
    def lost_hosts(self) -> list[int]:
        """The ranks whose keeper never said how they ended, since it is gone too or cannot be reached."""
        ended = {rank for rank, death in self.deaths.items() if death is not _LOST}
        return sorted(set(range(len(self._ranks))) - ended)

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or f"{reason} Collectives are refused until you call cluster.restart()."

    def send(self, rank: int, message: Any) -> None:
        self._ranks[rank].send(message)

    def _dispatch(self, rank: int, message: Any) -> None:
        self._handlers[type(message)](rank, message)
        if self.job and not self._referee.busy:
            self._review()
        else:
            self._collectives.review(thorough=False)

    def _review(self) -> None:
        self._collectives.review(thorough=True)
        if self.job:
            self.job.review()

    def _tick(self) -> None:
        if self._closed:
            return
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        self._collectives.poll()
        self._review()

    def _job_of(self, rank: int) -> Job | None:
        return self.job if rank in self._referee.running else None

    def _on_gate(self, rank: int, _: Gate) -> None:
        if job := self._job_of(rank):
            job.hold_step(rank)
        else:
            self.send(rank, GateAnswer(may_step=False))

    def _on_shown(self, rank: int, shown: Shown) -> None:
        if job := self._job_of(rank):
            job.transcript.add(rank, shown.outputs, shown.live)

    def _on_activity(self, rank: int, activity: Activity) -> None:
        line, threaded = activity
        (self._referee.threaded.add if threaded else self._referee.threaded.discard)(rank)
        if job := self._job_of(rank):
            job.places[rank] = f" {line}" if line else ""

    def _on_outcome(self, rank: int, outcome: Outcome) -> None:
        if job := self._job_of(rank):
            job.finish(rank, outcome)
        if outcome.paused_at is not None:
            self.paused[rank] = outcome.paused_at
        self.unresponsive.discard(rank)

    def _on_prompt(self, rank: int, prompt: Prompt) -> None:
        if job := self._job_of(rank):
            job.prompts.add(rank, prompt)
        else:
            self.send(rank, Typed(prompt.serial, None))

    def _on_left_debugger(self, rank: int, left: LeftDebugger) -> None:
        if job := self._job_of(rank):
            job.prompts.note_leaving(rank, left)
            if left.how == "quit":
                job.interrupt()

    def _on_steps_so_far(self, rank: int, so_far: StepsSoFar) -> None:
        if job := self._job_of(rank):
            job.pause.steps_so_far[rank] = so_far.step

    def _on_step_end(self, rank: int, end: AtStepEnd) -> None:
        if job := self._job_of(rank):
            job.pause.arrived[rank] = end.step
            self._review()
        else:
            self.send(rank, PauseVerdict(pause=False))

    def _on_silence(self, rank: int) -> None:
        """The rank's own connection has ended. Its keeper should be about to say why."""
        asyncio.get_running_loop().call_later(_KEEPER_SECONDS, self._on_exit, rank, _LOST)

    def _on_exit(self, rank: int, death: Exit) -> None:
        self._ended[rank].set()
        if rank in self.deaths:
            return
        self.deaths[rank] = death
        self.unresponsive.discard(rank)
        self.refusal = None  # This reason outranks any earlier one.
        self.refuse(f"Rank {min(self.deaths)} {self.deaths[min(self.deaths)].cause}.")
        self._collectives.lose(rank, f"Rank {rank} {death.cause}.")
        if self.job and rank in self.job.ranks:
            self.job.lose(rank)
            self._review()
