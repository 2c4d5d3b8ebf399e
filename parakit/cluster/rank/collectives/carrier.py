"""Connections among ranks, and the threads that use them, so that the user's is never stuck in one."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch.distributed as dist

from parakit.cluster.protocol.collectives import Broken, Route
from parakit.cluster.rank.collectives.rehearsal import STAND_IN, NcclStandIn
from parakit.cluster.rank.threads import start_thread
from parakit.tensors.compat.c10d import stock_group

_LINGER_SECONDS = 5.0


class Cargo(Protocol):
    """A released call."""

    def launch(self, group: Any) -> None: ...
    def land(self) -> None:
        """Waits for whatever the host has to wait for, and completes the call."""

    def lands_at_once(self) -> bool:
        """Like `land`, but gives up after a moment."""


class Connection:
    """A backend among some ranks. If it fails they all drop it, since nothing frees a thread in it."""

    def __init__(
        self, route: Route, rank: int, store: dist.Store, on_failure: Callable[[Broken], None]
    ) -> None:
        self.route, self.launched, self.is_retired = route, 0, False
        self.group: Any = None
        self._place, self._store, self._on_failure = route.partners.index(rank), store, on_failure
        self._connecting = threading.Lock()
        self._carriers: dict[int | None, Carrier] = {}

    def carrier(self, tag: int | None) -> Carrier:
        """That of the messages with one tag, or of the collectives."""
        return self._carriers.get(tag) or self._carriers.setdefault(tag, Carrier(self))

    def launch(self, cargo: Cargo) -> bool:
        """Returns whether that went well. If not, the call stays open until the connection is dropped."""
        try:
            group = self.group or self._connect()
        except Exception as error:
            return self.fail(error)
        self.launched += 1
        try:
            cargo.launch(group)
        except Exception as error:
            self.launched -= 1
            return self.fail(error)
        return True

    def fail(self, error: Exception) -> bool:
        self._on_failure(Broken(self.route, self.launched, f"{type(error).__name__}: {error}"))
        return False

    def abort(self) -> None:
        """Ends the kernels that wait for a lost partner. Their results are undefined."""
        if self.group and self.route.backend == "nccl":
            start_thread("abort", self.group.abort)

    def _connect(self) -> Any:
        with self._connecting:
            if not self.group:
                store = dist.PrefixStore(repr(tuple(self.route)), self._store)
                backend, size = self.route.backend, len(self.route.partners)
                group = stock_group("gloo" if backend == STAND_IN else backend, store, self._place, size)
                self.group = NcclStandIn(group) if backend == STAND_IN else group
            return self.group


class Carrier:
    """Runs the calls of one lane in the order of their release, which is the same on all its members."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[tuple[Cargo, bool]] = deque()  # with whether it has been launched
        self._is_busy = self._has_thread = False

    def carry(self, cargo: Cargo) -> None:
        with self._lock:
            self._queue.append((cargo, False))
            self._wake()

    def reserve(self) -> bool:
        """Whether the caller may `run` the next call itself, which saves waking two threads."""
        with self._lock:
            if self._is_busy or self._queue or not self._connection.launched:
                return False
            self._is_busy = True
            return True

    def run(self, cargo: Cargo) -> None:
        if not self._connection.launch(cargo):
            return
        has_landed = cargo.lands_at_once()
        with self._lock:
            self._is_busy = False
            if not has_landed:
                self._queue.appendleft((cargo, True))
            if self._queue:
                self._wake()

    def _wake(self) -> None:
        self._changed.notify()
        if not self._has_thread:
            self._has_thread = True
            start_thread("carrier", self._work)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        # A frame of its own, so that the last call's tensors are let go while the thread idles.
        with self._lock:
            if not self._changed.wait_for(lambda: self._queue and not self._is_busy, _LINGER_SECONDS):
                self._has_thread = False
                return False
            (cargo, is_launched), self._is_busy = self._queue.popleft(), True
        if self._connection.is_retired or not (is_launched or self._connection.launch(cargo)):
            return False
        try:
            cargo.land()
        except Exception as error:
            return self._connection.fail(error)
        self._is_busy = False
        return True
