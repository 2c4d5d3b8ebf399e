"""One set of ranks from start to end, as the user's thread sees it: it asks, shows output and waits."""

from __future__ import annotations

import asyncio
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from parakit.cluster.controller.conversation import Keyboard, continues_all, wanted_rank
from parakit.cluster.controller.diagnosis import ClusterStatus
from parakit.cluster.controller.failed_cell import FailedCell
from parakit.cluster.controller.hub import Hub, call_on_hub, on_hub
from parakit.cluster.controller.probes import Stacks
from parakit.cluster.controller.prompts import Prompts
from parakit.cluster.controller.recovery import recover
from parakit.cluster.display.live_chart import LiveChart
from parakit.cluster.display.metrics import Metrics
from parakit.cluster.display.screens import screen_for
from parakit.cluster.display.transcript import Transcript
from parakit.cluster.launching.launcher import Launcher
from parakit.cluster.protocol.debugging import Prompt, Question, ReadMemory, ReadStack
from parakit.cluster.protocol.errors import RankError
from parakit.cluster.protocol.record import CollectiveRecord
from parakit.cluster.protocol.requests import (
    RUNS_CODE,
    Debug,
    Execute,
    Leave,
    Request,
    Resume,
    Settings,
    Start,
)
from parakit.errors import ParakitError
from parakit.geometry.text import format_ranks

_REFRESH_SECONDS = 0.15
_STATUS_AFTER_SECONDS = 2.0
_LAST_CHANCE_SECONDS = 1.0
_LEAVING_SECONDS = 30.0
_PROMPT_SECONDS = 0.03
# How long an answer to a probe may take. Typing must not wait for a rank whose cell holds the GIL.
_PROBE_SECONDS = 3.0
_BUSY_PROBE_SECONDS = 0.5


@dataclass
class _Pending:
    result: Future[list[Any]]
    transcript: Transcript  # since the last prompt
    started: float
    request: Request
    charting: threading.Thread | None = None


class Session:
    """Starts ranks, and runs one request at a time on them."""

    def __init__(self, launcher: Launcher, settings: Settings, metrics: Metrics) -> None:
        self.hub, self._metrics = Hub(launcher.settings(settings), metrics), metrics
        self.failed_cell = FailedCell()
        self._next_post_mortem: int | None = None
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

    def submit(self, ranks: tuple[int, ...], request: Request, *, in_background: bool = False) -> None:
        self._clear_the_way(ranks)
        if isinstance(request, RUNS_CODE):
            if self.hub.refusal and not self.hub.settings.guard:
                raise RankError(self.hub.refusal, needs_restart=True)  # Nothing on the ranks would refuse.
            if in_background and self.hub.paused and not isinstance(request, Resume):
                raise ParakitError(
                    "A paused cell is in the background already. Run this one without --no-wait, or end the "
                    "paused one with cluster.stop()."
                )
            self._metrics.begin_cell()
        transcript, self._interrupts = Transcript(), 0
        result = on_hub(self._run(ranks, transcript, request))
        self._pending = _Pending(result, transcript, time.monotonic(), request)
        if in_background:
            self._pending.charting = LiveChart(self._metrics).follow(result)

    def wait(self, keyboard: Keyboard | None = None) -> list[Any]:
        """Shows the output of the request in progress until it ends, and returns each rank's value."""
        if (pending := self._pending) is None:
            return []
        result, runs_code = pending.result, isinstance(pending.request, RUNS_CODE)
        screen, chart = screen_for(pending.transcript), LiveChart(self._metrics)
        give_up_at, quiet_until = float("inf"), time.monotonic() + _REFRESH_SECONDS
        while not result.done() and time.monotonic() < give_up_at:
            try:
                if wait([result], _PROMPT_SECONDS).done:
                    break
                job, rest = self.hub.job, Transcript()
                if job and job.prompts.waiting and (found := on_hub(self.hub.take_prompt(rest)).result()):
                    before, screen, pending.transcript = screen, screen_for(rest), rest
                    before.finish()
                    self._converse(job.prompts, *found, keyboard or Keyboard())
                    pending.started = time.monotonic()
                    quiet_until = pending.started + _REFRESH_SECONDS
                elif time.monotonic() >= quiet_until:
                    quiet_until = time.monotonic() + _REFRESH_SECONDS
                    screen.refresh(self._live_status(pending.started))
                    if runs_code:
                        chart.refresh()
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
        if pending.charting:
            pending.charting.join()
        if runs_code:
            chart.finish()
        if isinstance(error := result.exception(), RankError):
            raise error.with_traceback(None)  # The hub's frames say nothing about the fault.
        return result.result()

    def debug(self, among: tuple[int, ...], keyboard: Keyboard) -> None:
        """Opens the debugger on the last failure's frames, on one rank after another as the user wishes."""
        self._clear_the_way(())
        self._next_post_mortem = self.failed_cell.choose(among)
        while (rank := self._next_post_mortem) is not None:
            self._next_post_mortem = None
            self.submit((rank,), Debug())
            self.wait(keyboard)

    def pause(self, seconds: float) -> int | None:
        """The step after which the cell in the background has paused, or None if it ended first."""
        pending, job = self._pending, call_on_hub(lambda: self.hub.job)
        request = pending.request if pending else None
        if pending and (isinstance(request, Resume) or (isinstance(request, Execute) and request.pausable)):
            try:
                if job:
                    call_on_hub(job.pause.want, not (job.failed or job.outcomes))
                self._await_pause(pending.result, seconds)
            finally:
                if job:
                    call_on_hub(job.pause.want, False)
            self.wait()
        elif not self.hub.paused:
            raise ParakitError("No cell is running in the background. Start one with %%ranks --no-wait.")
        return next(iter(self.hub.paused.values()), None)

    def ask_one(self, ranks: tuple[int, ...] | None, question: Question) -> Any:
        """The answer of one of these ranks, an idle one if possible; or None."""
        hub, job = self.hub, self.hub.job
        busy = hub.unresponsive | (set(job.ranks) - job.outcomes.keys() if job else set())
        living = [rank for rank in self._living() if ranks is None or rank in ranks]
        chosen = sorted(living, key=busy.__contains__)[:1]
        seconds = _PROBE_SECONDS if busy.isdisjoint(chosen) else _BUSY_PROBE_SECONDS
        return next(iter(on_hub(hub.probes.ask(chosen, question, seconds)).result().values()), None)

    def stacks(self) -> Stacks:
        found = on_hub(self.hub.probes.ask(self._living(), ReadStack(), _PROBE_SECONDS)).result()
        status, stacks = self.status(), Stacks()
        for rank, state in status.states.items():
            if rank in found:
                # The stack says where a running rank is, and the state may be half a second old.
                headline = "running" if state.startswith("running") else state
                stacks[rank] = f"{headline}\n{found[rank] or ''}".rstrip()
            elif rank in self.hub.deaths:
                stacks[rank] = state
            else:
                stacks[rank] = (
                    f"gives no answer, so it is frozen or in C code that holds the GIL. Last: {state}"
                )
        return stacks

    def memory(self) -> dict[int, dict[str, int]]:
        found = on_hub(self.hub.probes.ask(self._living(), ReadMemory(), _PROBE_SECONDS)).result()
        return {rank: found.get(rank) or {} for rank in range(self.hub.settings.world_size)}

    def status(self) -> ClusterStatus:
        return on_hub(self.hub.status()).result()

    def close(self) -> Future[None]:
        return on_hub(self._close())

    def reachable(self) -> list[int]:
        return [rank for rank in self._living() if rank not in self.hub.unresponsive]

    def _living(self) -> list[int]:
        return [rank for rank in range(self.hub.settings.world_size) if rank not in self.hub.deaths]

    def _await_pause(self, result: Future[Any], seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while not wait([result], _PROMPT_SECONDS).done:
            if (job := self.hub.job) and job.prompts.waiting:
                raise ParakitError(f"Cannot pause while a rank waits at a prompt.\n\n{self.status()}")
            if time.monotonic() >= give_up_at:
                raise ParakitError(
                    f"The ranks did not all end an optimizer step within {seconds:g} s, so the cell goes on."
                    f"\n\n{self.status()}\n\nEvery rank must step a torch.optim optimizer equally often. To "
                    "stop the cell anywhere, interrupt cluster.wait()."
                )

    def _converse(self, prompts: Prompts, rank: int, prompt: Prompt, keyboard: Keyboard) -> None:
        """Answers a prompt. The debugger's commands that concern other ranks are carried out here."""
        line = keyboard.read(rank, prompt)
        command = line or "" if prompt.kind == "debugger" else ""
        is_post_mortem = self._pending is not None and isinstance(self._pending.request, Debug)
        stopped = self.failed_cell.ranks if is_post_mortem else call_on_hub(prompts.in_debugger)
        if continues_all(command):
            for each in call_on_hub(prompts.in_debugger):
                call_on_hub(prompts.answer, each, "continue")
        elif (other := wanted_rank(command)) is None:
            call_on_hub(prompts.answer, rank, line)
        elif other not in stopped:
            print(f"*** Rank {other} is not stopped. Choose from {format_ranks(stopped)}.", flush=True)
        elif is_post_mortem:
            self._next_post_mortem = other
            call_on_hub(prompts.answer, rank, "quit")
        else:
            call_on_hub(prompts.hand_to, other)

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
        if isinstance(request, Resume):
            self.hub.paused = {}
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
        self.failed_cell = self.failed_cell.after(job)
        if error := await recover(self.hub, job):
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
                "Call cluster.wait() first; interrupting that stops the cell. cluster.pause() holds a "
                "training loop between two steps."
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
            living = self.reachable()
            rescue = f" Until then, pass ranks= to reach {format_ranks(living)}." if living else ""
            reason = hub.refusal or f"Still busy with an earlier cell: {format_ranks(lost)}."
            raise RankError(f"{reason}{rescue}", ranks=lost, needs_restart=True)

    def _live_status(self, started: float) -> str:
        if time.monotonic() < started + _STATUS_AFTER_SECONDS and not self._interrupts:
            return ""
        stopping = "\nStopping. Interrupt again to stop at once, even inside an optimizer step."
        return f"{self.status()}{stopping if self._interrupts else ''}"
