"""One set of ranks from start to end, as the user's thread sees it: it asks, shows output and waits."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

from parakit.cluster.controller.diagnosis import ClusterStatus
from parakit.cluster.controller.hub import Hub, on_hub
from parakit.cluster.controller.recovery import recover
from parakit.cluster.display.screens import screen_for
from parakit.cluster.display.transcript import Transcript
from parakit.cluster.launching.launcher import Launcher
from parakit.cluster.protocol.errors import RankError
from parakit.cluster.protocol.record import CollectiveRecord
from parakit.cluster.protocol.requests import RUNS_CODE, Leave, Request, Settings, Start
from parakit.errors import ParakitError
from parakit.geometry.text import format_ranks

_REFRESH_SECONDS = 0.15
_STATUS_AFTER_SECONDS = 2.0
_LAST_CHANCE_SECONDS = 1.0
_LEAVING_SECONDS = 30.0


class _Pending(NamedTuple):
    result: Future[list[Any]]
    transcript: Transcript
    started: float


class Session:
    """Starts ranks, and runs one request at a time on them."""

    def __init__(self, launcher: Launcher, settings: Settings) -> None:
        self.hub = Hub(launcher.settings(settings))
        self.record = CollectiveRecord(settings.world_size)
        self.hardware = ""
        self._pending: _Pending | None = None
        self._interrupts = 0
        self._closing = False
        starting = on_hub(self._start(launcher))
        try:
            starting.result()
        except BaseException:
            starting.cancel()
            on_hub(self.hub.close()).result()
            raise

    def submit(self, ranks: tuple[int, ...], request: Request) -> None:
        self._clear_the_way(ranks)
        if self.hub.refusal and not self.hub.settings.guard and isinstance(request, RUNS_CODE):
            raise RankError(self.hub.refusal, needs_restart=True)  # Nothing on the ranks would refuse.
        transcript, self._interrupts = Transcript(), 0
        self._pending = _Pending(on_hub(self._run(ranks, transcript, request)), transcript, time.monotonic())

    def wait(self) -> list[Any]:
        """Shows the output of the request in progress until it ends, and returns each rank's value."""
        if self._pending is None:
            return []
        result, transcript, started = self._pending
        screen, give_up_at = screen_for(transcript), float("inf")
        while not result.done() and time.monotonic() < give_up_at:
            try:
                if not wait([result], _REFRESH_SECONDS).done:
                    screen.refresh(self._live_status(started))
            except KeyboardInterrupt:
                self._interrupts += 1
                on_hub(self.hub.interrupt())
                if self._interrupts > 1:
                    give_up_at = min(give_up_at, time.monotonic() + _LAST_CHANCE_SECONDS)
        if not result.done():
            screen.refresh("")
            raise RankError(
                f"Interrupted, but some ranks are in code that cannot be stopped.\n\n{self.status()}\n\n"
                "cluster.wait() waits for them and keeps their variables; cluster.restart() ends them.",
                interrupted=True,
            )
        self._pending = None
        screen.finish()
        if isinstance(error := result.exception(), RankError):
            raise error.with_traceback(None)  # The hub's frames say nothing about the fault.
        return result.result()

    def status(self) -> ClusterStatus:
        return on_hub(self.hub.status()).result()

    def close(self) -> Future[None]:
        return on_hub(self._close())

    async def _start(self, launcher: Launcher) -> None:
        hub = self.hub
        await hub.connect(await launcher.launch(hub.settings.world_size))
        everyone = tuple(range(hub.settings.world_size))
        job = await hub.run(everyone, Transcript(), Start(hub.settings))
        for rank, death in hub.deaths.items():
            words = death.last_words or launcher.last_words()
            raise RankError(f"Rank {rank} {death.cause} while starting.\n{words}".strip(), ranks=[rank])
        for outcome in job.outcomes.values():
            if outcome.failure and not outcome.stopped:
                raise ParakitError(outcome.failure.summary.removeprefix("ParakitError: "))
        kinds = {outcome.value for outcome in job.outcomes.values()}
        if len(kinds) > 1:
            raise ParakitError(f"The hosts differ: {' and '.join(sorted(kinds))}. Pass device='cpu'.")
        self.hardware = kinds.pop()

    async def _run(self, ranks: tuple[int, ...], transcript: Transcript, request: Request) -> list[Any]:
        started = time.monotonic()
        job = await self.hub.run(ranks, transcript, request)
        if self._closing:
            raise ParakitError("The cluster was closed or restarted while this cell ran.")
        outcomes = [job.outcomes[rank] for rank in sorted(job.outcomes)]
        if isinstance(request, RUNS_CODE):
            self.record = CollectiveRecord(
                self.hub.settings.world_size,
                time.monotonic() - started,
                tuple(event for outcome in outcomes for event in outcome.events),
                sum(outcome.dropped_events for outcome in outcomes),
            )
        if error := await recover(self.hub, job, on_gpu=self.hardware.startswith("CUDA")):
            raise error
        return [outcome.value for outcome in outcomes]

    async def _close(self) -> None:
        hub, self._closing = self.hub, True
        if not (hub.job or hub.deaths or hub.unresponsive):
            everyone = tuple(range(hub.settings.world_size))
            with suppress(TimeoutError):
                await asyncio.wait_for(hub.run(everyone, Transcript(), Leave()), _LEAVING_SECONDS)
        await hub.close()

    def _clear_the_way(self, ranks: tuple[int, ...]) -> None:
        if self._pending and not self._pending.result.done():
            raise ParakitError(
                f"The ranks are still running an earlier cell.\n\n{self.status()}\n\n"
                "Call cluster.wait() first; interrupting that stops the cell."
            )
        if self._pending:
            try:
                self.wait()
            except RankError as error:
                if not error.interrupted:  # The user has been told of an interrupt already.
                    error.args = (f"This did not run, because the earlier cell failed.\n\n{error}",)
                    raise
        hub = self.hub
        if lost := (hub.deaths.keys() | hub.unresponsive) & set(ranks):
            living = set(range(hub.settings.world_size)) - hub.deaths.keys() - hub.unresponsive
            rescue = f" Until then, pass ranks= to reach {format_ranks(living)}." if living else ""
            reason = hub.refusal or f"Still busy with an earlier cell: {format_ranks(lost)}."
            raise RankError(f"{reason}{rescue}", ranks=lost, needs_restart=True)

    def _live_status(self, started: float) -> str:
        if time.monotonic() < started + _STATUS_AFTER_SECONDS and not self._interrupts:
            return ""
        stopping = "\nStopping. Interrupt again to stop at once, even inside an optimizer step."
        return f"{self.status()}{stopping if self._interrupts else ''}"
