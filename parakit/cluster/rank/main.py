"""The life of a rank: it carries out the notebook's requests, one after another."""

from __future__ import annotations

import atexit
import builtins
import faulthandler
import functools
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
from parakit.cluster.protocol.messages import Activity, Changes, Interrupt, Outcome
from parakit.cluster.protocol.requests import (
    RUNS_CODE,
    CallFunction,
    Execute,
    Leave,
    ListChanges,
    MakeRepair,
    Pull,
    Push,
    Repair,
    Run,
    Settings,
    Specs,
    Start,
)
from parakit.cluster.protocol.shipping import Parcel, Part, pack, unpack
from parakit.cluster.protocol.wire import Channel
from parakit.cluster.rank import frames, hardware
from parakit.cluster.rank.collectives import guard
from parakit.cluster.rank.collectives.operations import Operations
from parakit.cluster.rank.collectives.store import LinkStore
from parakit.cluster.rank.interrupts import Interrupts, atomic
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.output.bars import redirect_bars
from parakit.cluster.rank.output.capture import Capture
from parakit.cluster.rank.recovery.repair import reset_models, reshard_models
from parakit.cluster.rank.recovery.training import Training
from parakit.cluster.rank.shell import RankShell
from parakit.cluster.rank.threads import start_thread, user_threads
from parakit.geometry.spec import ModelSpecs
from parakit.tensors.compat.c10d import NO_TIMEOUT
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.describe import is_distributed, local_pieces, spec_of, specs_of
from parakit.tensors.dtensor import reduce_partial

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
    builtins.input = _refuse_input
    link = Link(channel)
    rank = Rank(link)
    link.listen()
    while True:
        rank.carry_out(rank.requests.get())


def _refuse_input(prompt: object = "", /) -> str:
    raise EOFError("Ranks have no keyboard. Call input() in a plain cell, and cluster.push() the answer.")


class Rank:
    """Carries out requests. Each has a method, whose arguments are the request's fields."""

    def __init__(self, link: Link) -> None:
        self._link, self._interrupts, self._capture = link, Interrupts(), Capture(link)
        self._shell, self._store = RankShell.instance(), LinkStore(link)
        self._operations = Operations(link, self._interrupts, self._store)
        self._training = Training(link, self._interrupts, self._operations)
        self._activity = Activity(None, threaded=False)
        self._reporting = threading.Lock()
        self._shell.send_displays_to(self._capture.add)
        redirect_bars(self._capture)
        self.requests: queue.SimpleQueue[Run] = queue.SimpleQueue()
        self._methods: dict[type, Callable[..., Any]] = {
            Start: self.start,
            Execute: self.execute,
            CallFunction: self.call,
            Push: self.push,
            Pull: self.pull,
            Specs: self.specs,
            ListChanges: self.changes,
            MakeRepair: self.repair,
            Leave: self.leave,
        }
        link.on(Run, self._on_request)
        link.on(Interrupt, lambda interrupt: self._interrupts.request(interrupt.by_user))
        start_thread("ticker", self._tick)

    def carry_out(self, run: Run) -> None:
        rank, cell, request = run
        self._operations.rank = rank
        self._operations.begin(cell)
        if not isinstance(request, ListChanges):
            self._training.begin(runs_code=isinstance(request, RUNS_CODE))
        self._capture.begin()
        value = failure = None
        try:
            value = self._interrupts.run(self._methods[type(request)], *request)
            phase = self._training.phase(None)
        except BaseException as error:
            if self._link.is_forked:  # The user's own fork has come back here.
                os._exit(1)
            failure, phase = frames.describe(error), self._training.phase(error)
        if self._link.is_forked:
            os._exit(0)
        stopped = self._interrupts.end()
        self._operations.settle()
        self._capture.end()
        self._report_activity()
        outcome = Outcome(
            value, failure, stopped, phase, self._training.progress(), *self._operations.record()
        )
        self._link.send(outcome)

    def start(self, settings: Settings) -> str:
        rank, size = self._operations.rank, settings.world_size
        device, backend = hardware.set_up(settings, rank)
        if settings.guard:
            guard.install(self._operations, device, size)
        dist.init_process_group(backend, store=self._store, rank=rank, world_size=size, timeout=NO_TIMEOUT)
        self._shell.user_ns.update(
            torch=torch, dist=dist, pk=parakit, rank=rank, world_size=size, device=device
        )
        return f"{device.type.upper()}, {'NCCL' if backend == 'nccl' else backend}"

    def execute(self, source: str, name: str) -> None:
        self._shell.run_source(source, name)

    def call(self, parcel: Parcel) -> Parcel:
        function, args, kwargs = unpack(parcel)
        return pack(function(*args, **kwargs), "the result", _parts(whole=False))

    def push(self, parcel: Parcel) -> None:
        self._shell.user_ns.update(unpack(parcel))

    def pull(self, expression: str, whole: bool) -> Parcel:
        return pack(self._evaluate(expression), repr(expression), _parts(whole=whole))

    def specs(self, expression: str) -> ModelSpecs:
        value = self._evaluate(expression)
        return specs_of({expression: value} if isinstance(value, torch.Tensor) else value)

    @atomic
    def changes(self) -> Changes:
        return self._training.changes()

    @atomic
    def repair(self, wanted: Repair, took_part: tuple[int, ...]) -> None:
        if wanted.reset:
            reset_models(clear_gradients=wanted.clear_gradients)
        elif wanted.reshard:
            reshard_models()
        if wanted.rewind and self._operations.rank in took_part:
            self._training.rewind_random_state()

    def leave(self) -> None:
        """What Python does at its exit, short of the slow unloading."""
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for method, values in (("flush", gc.get_objects()), ("close", list(self._shell.user_ns.values()))):
            for file in (each for each in values if io.IOBase in type(each).__mro__ or type(each) in _FILES):
                with suppress(OSError, ValueError):
                    if file.writable():
                        getattr(file, method)()

    def _on_request(self, run: Run) -> None:
        self._interrupts.reset()  # On the link's thread, or it could undo an interrupt that follows at once.
        self.requests.put(run)

    def _evaluate(self, expression: str) -> Any:
        return eval(compile(expression, "<expression>", "eval", dont_inherit=True), self._shell.user_ns)

    def _tick(self) -> None:
        while True:
            for _ in range(_TICKS_A_REPORT):
                time.sleep(_TICK_SECONDS)
                self._interrupts.retry()
                self._capture.tick()
            self._report_activity()

    def _report_activity(self) -> None:
        with self._reporting:
            line = frames.main_threads_line()
            activity = Activity(line and "{}: {}".format(*line), bool(user_threads()))
            if activity != self._activity:
                self._activity = activity
                self._link.send(activity)


def _parts(*, whole: bool) -> Callable[[Any], Part | None]:
    """Replaces each distributed tensor by what this rank holds of it."""
    known: dict[int, Part] = {}
    own = functools.partial(torch.Tensor.to, device="cpu", copy=True)  # A view would bring its whole storage.

    def part_of(value: Any) -> Part | None:
        if not isinstance(value, torch.Tensor) or not is_distributed(value):
            return None
        if id(value) not in known:
            tensor = reduce_partial(value) if whole else value
            if whole:
                pieces = tuple((box, own(piece)) for box, piece in local_pieces(tensor))
                known[id(value)] = Part(len(known), None, spec_of(tensor), pieces)
            else:
                known[id(value)] = Part(len(known), own(local_tensor(tensor).detach()))
        return known[id(value)]

    return part_of
