"""The life of a rank: it carries out the notebook's requests, one after another."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import io
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

import parakit
from parakit.cluster.log import send_logs_to
from parakit.cluster.protocol.collectives import Unrepaired
from parakit.cluster.protocol.messages import Activity, Changes, Interrupt, Outcome
from parakit.cluster.protocol.requests import (
    RUNS_CODE,
    CallFunction,
    Debug,
    Execute,
    Leave,
    ListChanges,
    MakeRepair,
    Pull,
    PullLocals,
    Push,
    ReleaseFrames,
    Repair,
    Resume,
    Run,
    Settings,
    Specs,
    Start,
)
from parakit.cluster.protocol.shipping import Parcel, unpack
from parakit.cluster.protocol.wire import Channel
from parakit.cluster.rank import frames, hardware, patches
from parakit.cluster.rank.collectives.operations import Operations
from parakit.cluster.rank.collectives.store import LinkStore
from parakit.cluster.rank.debugging.debugger import Breakpoints
from parakit.cluster.rank.debugging.keyboard import Keyboard
from parakit.cluster.rank.debugging.logbook import Logbook
from parakit.cluster.rank.debugging.pauses import EndOfLoop, Pauses
from parakit.cluster.rank.debugging.post_mortem import PostMortem
from parakit.cluster.rank.debugging.probes import Probes
from parakit.cluster.rank.interrupts import Interrupts, atomic
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.output.capture import Capture
from parakit.cluster.rank.recovery.repair import reset_models, reshard_models
from parakit.cluster.rank.recovery.training import Training
from parakit.cluster.rank.recovery.unwatched import Unwatched
from parakit.cluster.rank.shell import RankShell
from parakit.cluster.rank.solitude import alone
from parakit.cluster.rank.threads import start_thread, user_threads
from parakit.cluster.rank.values import pack_value, pack_variables
from parakit.geometry.spec import ModelSpecs
from parakit.tensors.compat.c10d import NO_TIMEOUT
from parakit.tensors.describe import specs_of

_TICK_SECONDS = 0.05
_TICKS_A_REPORT = 10
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def prepare() -> None:
    """What the keeper does once, before it forks any rank."""
    RankShell.create()


def serve(channel: Channel) -> None:
    """Runs until the notebook ends this process."""
    hardware.die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable(2, all_threads=False)
    link = Link(channel)
    rank = Rank(link)
    link.listen()
    while True:
        rank.carry_out(rank.requests.get())


class Rank:
    """Carries out requests. Each has a method, whose arguments are the request's fields."""

    def __init__(self, link: Link) -> None:
        self._link, self._interrupts, self._capture = link, Interrupts(), Capture(link)
        self._shell, self._store = RankShell.instance(), LinkStore(link)
        self._operations = Operations(link, self._interrupts, self._store)
        self._training: Training | Unwatched = Unwatched()
        self._logbook, self._probes = Logbook(link), Probes(link, self._shell)
        self._breakpoints = Breakpoints(link, self._interrupts)
        self._pauses = Pauses(link, self._operations.meetings.report, self._park)
        self._post_mortem = PostMortem(link, patches.watch_for_training)
        self._activity = Activity(None, threaded=False)
        self._reporting = threading.Lock()
        self._shell.send_displays_to(self._capture.add)
        self._shell.open_post_mortem = self._post_mortem.debug
        send_logs_to(self._logbook.add)
        keyboard = Keyboard(link, self._interrupts, self._flush_output)
        patches.for_the_notebook(self._capture, keyboard, self._breakpoints)
        self.requests: queue.SimpleQueue[Run] = queue.SimpleQueue()
        self._methods: dict[type, Callable[..., Any]] = {
            Start: self.start,
            Execute: self.execute,
            CallFunction: self.call,
            Push: self.push,
            Pull: self.pull,
            PullLocals: self.pull_locals,
            Specs: self.specs,
            Debug: self._post_mortem.debug,
            ReleaseFrames: self._post_mortem.release,
            ListChanges: self.changes,
            MakeRepair: self.repair,
            Leave: self.leave,
        }
        link.on(Run, self._on_request)
        link.on(Interrupt, lambda interrupt: self._interrupts.request(interrupt.by_user))
        start_thread("ticker", self._tick)

    def carry_out(self, run: Run) -> None:
        request = run.request
        self._begin(run)
        self._pauses.begin_cell(pausable=isinstance(request, Execute) and request.pausable)
        try:
            value = self._interrupts.run(self._methods[type(request)], *request)
        except EndOfLoop:
            self._end(Outcome())
        except BaseException as error:
            if self._link.is_forked:  # The user's own fork has come back here.
                os._exit(1)
            self._breakpoints.end_cell()
            has_frames = isinstance(request, RUNS_CODE) and self._post_mortem.keep(error)
            self._end(Outcome(failure=frames.describe(error), has_frames=has_frames), error)
        else:
            self._end(Outcome(value))

    def start(self, settings: Settings) -> str:
        rank, size = self._operations.rank, settings.world_size
        device, backend = hardware.set_up(settings, rank)
        if settings.guard:
            self._training = Training(self._link, self._interrupts, self._operations)
            patches.for_the_guard(self._operations, device, size)
            patches.for_recovery(self._training)
        self._probes.device = device
        # The guard takes CPU tensors under any backend.
        backends = "cpu:gloo,cuda:nccl" if backend == "nccl" and not settings.guard else backend
        dist.init_process_group(backends, store=self._store, rank=rank, world_size=size, timeout=NO_TIMEOUT)
        self._shell.user_ns.update(
            torch=torch, dist=dist, pk=parakit, rank=rank, world_size=size, device=device
        )
        return f"{device.type.upper()}, {'NCCL' if backend == 'nccl' else backend}"

    def execute(self, source: str, name: str, pausable: bool) -> None:
        if pausable:
            patches.for_pauses(self._pauses)
        self._shell.run_source(source, name)

    def call(self, parcel: Parcel) -> Parcel:
        function, args, kwargs = unpack(parcel)
        return pack_value(function(*args, **kwargs), "the result")

    def push(self, parcel: Parcel) -> None:
        self._shell.user_ns.update(unpack(parcel))

    def pull(self, expression: str, whole: bool, frame: int | None) -> Parcel:
        if frame is None:
            return pack_value(self._evaluate(expression, self._shell.user_ns), repr(expression), whole=whole)
        with alone():
            value = self._evaluate(expression, self._post_mortem.namespace(frame))
            return pack_value(value, repr(expression), whole=whole)

    def pull_locals(self, frame: int) -> dict[str, Parcel | str]:
        with alone():
            return pack_variables(self._post_mortem.variables(frame))

    def specs(self, expression: str) -> ModelSpecs:
        value = self._evaluate(expression, self._shell.user_ns)
        return specs_of({expression: value} if isinstance(value, torch.Tensor) else value)

    @atomic
    def changes(self) -> Changes:
        return self._training.changes()

    @atomic
    def repair(self, wanted: Repair, took_part: tuple[int, ...]) -> Unrepaired | None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # The stop may have come before a stream's wait for NCCL.
        left = None
        if wanted.reset:
            left = reset_models(clear_gradients=wanted.clear_gradients)
        elif wanted.reshard:
            reshard_models()
        if wanted.rewind and self._operations.rank in took_part:
            self._training.rewind_random_state()
        return left

    def leave(self) -> None:
        """What Python does at its exit, short of the slow unloading."""
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for method, values in (("flush", gc.get_objects()), ("close", list(self._shell.user_ns.values()))):
            for file in (each for each in values if io.IOBase in type(each).__mro__ or type(each) in _FILES):
                with suppress(OSError, ValueError):
                    if file.writable():
                        getattr(file, method)()

    def _begin(self, run: Run) -> None:
        self._operations.rank = run.rank
        self._operations.begin(run.cell)
        if not isinstance(run.request, ListChanges):
            self._training.begin(runs_code=isinstance(run.request, RUNS_CODE))
        self._capture.begin()

    def _end(self, outcome: Outcome, error: BaseException | None = None) -> None:
        if self._link.is_forked:
            os._exit(0)
        self._breakpoints.end_cell()
        phase, stopped = self._training.phase(error), self._interrupts.end()
        self._operations.settle()
        self._logbook.send(wait=True)
        self._capture.end()
        self._report_activity()
        progress, (events, dropped) = self._training.progress(error), self._operations.record()
        outcome = outcome._replace(holds_frames=self._post_mortem.holds_frames)
        self._link.send(
            outcome._replace(
                stopped=stopped, phase=phase, progress=progress, events=events, dropped_events=dropped
            )
        )

    def _park(self, step: int) -> bool:
        """Ends the job in the middle of its cell, and serves other requests until one resumes that."""
        self._end(Outcome(paused_at=step))
        while not isinstance((run := self.requests.get()).request, Resume):
            self.carry_out(run)
        self._begin(run)
        return run.request.go_on

    def _flush_output(self) -> None:
        for stream in self._capture.streams:
            stream.release()
        self._capture.tick()

    def _on_request(self, run: Run) -> None:
        self._interrupts.reset()  # On the link's thread, or it could undo an interrupt that follows at once.
        self._pauses.forget_request()
        self.requests.put(run)

    def _evaluate(self, expression: str, namespace: dict[str, Any]) -> Any:
        return eval(compile(expression, "<expression>", "eval", dont_inherit=True), namespace)

    def _tick(self) -> None:
        while True:
            for _ in range(_TICKS_A_REPORT):
                time.sleep(_TICK_SECONDS)
                self._interrupts.retry()
                self._capture.tick()
            self._logbook.send(wait=False)
            self._report_activity()

    def _report_activity(self) -> None:
        with self._reporting:
            line = frames.main_threads_line()
            activity = Activity(line and "{}: {}".format(*line), bool(user_threads()))
            if activity != self._activity:
                self._activity = activity
                self._link.send(activity)
