"""A rank's collectives, from the call to the result."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parakit.cluster.protocol.collectives import Block, Broken, Call, Cancel, Go, Join, Lost, Renew, Signature
from parakit.cluster.protocol.record import CollectiveEvent
from parakit.cluster.rank.collectives.carrier import Carrier
from parakit.cluster.rank.frames import main_threads_line, users_line
from parakit.cluster.rank.interrupts import Interrupts, atomic
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.threads import Origins, in_background, start_thread
from parakit.errors import ParakitError
from parakit.tensors.compat import steps
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.compat.c10d import PythonWork, wait_first

# Moves the data, given the gloo group of the ranks that take part.
Transfer = Callable[[dist.ProcessGroup], None]
_MOST_EVENTS = 10_000
_CANCELLED = "This collective never ran: its cell failed first."


class Operation(PythonWork):
    """The handle of one call. Waiting for it is waiting for a lock, from which a rank can be freed."""

    def __init__(self, owner: Operations, call: Call, transfer: Transfer | None, results: list[Any]) -> None:
        super().__init__()
        self.call, self.partners = call, call.members
        self.called_at, self.released_at = time.monotonic(), 0.0
        self.error: str | None = None
        self.said_blocked = False
        self.transfer, self._owner, self._results = transfer, owner, results
        self._inference = torch.is_inference_mode_enabled()
        self._done, self._latch = False, threading.Lock()
        self._latch.acquire()
        self._futures: list[torch.futures.Future[None]] = []

    def run(self, group: dist.ProcessGroup) -> None:
        if transfer := self.transfer:
            with torch.inference_mode() if self._inference else torch.no_grad():
                transfer(group)
        self._owner.finish(self.call.id)

    def complete(self, error: str | None) -> None:
        self.error, self.transfer, self._done = error, None, True
        self._latch.release()
        while self._futures:
            # Their callbacks may wait for further collectives, so they cannot run on this thread.
            start_thread("future", self._futures.pop().set_result, None)

    def join(self, seconds: float = -1) -> bool:
        """Waits for the end, whatever it is."""
        if not self._done and self._latch.acquire(timeout=seconds):
            self._latch.release()
        return self._done

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            if not self.join(timeout.total_seconds()):
                raise dist.DistError(f"Timed out after {timeout} in {self.call.describe()}")
        elif not self._done:
            self._owner.block_on(self)
        if self.error:
            raise self._owner.exception_for(self.error)
        return True

    def wait_quietly(self) -> None:
        """Waits for the end and raises no error of this call's: its future does."""
        if not self._done:
            self._owner.block_on(self)

    def get_future(self) -> torch.futures.Future[Any]:
        start: torch.futures.Future[None] = torch.futures.Future()
        # Only a callback that raises gives a future which C++ sees as failed. With `set_exception`, DDP
        # would take the exception for a tensor and crash.
        future = start.then(lambda _: self.wait() and self._results)
        with self._owner.lock:
            waiting = not self._done
            if waiting:
                self._futures.append(start)
        if not waiting:
            start.set_result(None)
        if in_backward():  # DDP is about to wait in C++, where the referee would not hear of it.
            steps.after_backward(self.wait)
        elif waiting:
            wait_first(future, self.wait_quietly)
        return future

    def is_completed(self) -> bool:
        return self._done

    def is_success(self) -> bool:
        return self._done and not self.error

    def exception(self) -> Exception | None:
        return ParakitError(self.error) if self.error else None

    def result(self) -> list[torch.Tensor]:
        return self._results

    def source_rank(self) -> int:
        return self.call.members.index(self.partners[0])


class Operations:
    """Announces calls to the referee, hands the released ones to carriers, and keeps the record."""

    def __init__(self, link: Link, interrupts: Interrupts, store: dist.Store) -> None:
        self.rank, self.store = 0, store
        self.lock = threading.RLock()
        self.communicated = False  # since the last optimizer step
        self._link, self._interrupts = link, interrupts
        self._serials, self._origins = itertools.count(), Origins()
        self._open: dict[int, Operation] = {}
        self._carriers: dict[tuple[int, ...], Carrier] = {}
        self._generations: Counter[tuple[int, ...]] = Counter()
        self._events: deque[CollectiveEvent] = deque(maxlen=_MOST_EVENTS)
        self._event_count, self._began_at = 0, time.monotonic()
        link.on(Go, self._on_go)
        link.on(Cancel, self._on_cancel)
        link.on(Renew, self._on_renew)
        link.on(Lost, self._on_lost)

    @atomic
    def submit(
        self,
        signature: Signature,
        group: tuple[str, tuple[int, ...], str],
        transfer: Transfer | None,
        results: list[Any],
        *,
        blocking: bool,
    ) -> Operation:
        """Announces a call on a group (its name, members and axis). With no transfer it is just a meeting."""
        if self._link.is_forked:
            raise ParakitError(
                "A process forked from a rank, such as a DataLoader worker, cannot communicate."
            )
        on_main = threading.current_thread() is threading.main_thread()
        background = not on_main and in_background()
        found = users_line(sys._getframe()) if on_main or background else main_threads_line()
        line = found or ("a background thread" if background else "a library call", "")
        cell = self._origins.current() if background else 0
        call = Call(self.rank, next(self._serials), signature, *group, *line, background, cell)
        operation = self._open[call.id] = Operation(self, call, transfer, results)
        operation.said_blocked = blocking and not background
        self.communicated |= not background
        self._link.send(Join(call, operation.said_blocked))
        return operation

    def block_on(self, operation: Operation) -> None:
        """Waits without a time limit. The referee knows of it, which is how it sees a deadlock."""
        known = operation.said_blocked or operation.released_at or operation.call.background
        tell = not (known or in_background())
        try:
            if tell:
                self._link.send(Block(operation.call.id))
            operation.join()
        except BaseException:
            self._link.send(Block(None))
            raise

    def exception_for(self, error: str) -> BaseException:
        if error == _CANCELLED and self._interrupts.stopped:
            return self._interrupts.stop()
        return ParakitError(error)

    def begin(self, cell: int) -> None:
        """Starts a new record."""
        self._origins.begin(cell)
        with self.lock:
            self._events.clear()
            self._event_count, self._began_at = 0, time.monotonic()

    def settle(self) -> None:
        """Waits for the cell's released operations, so that none writes into a tensor later."""
        for operation in list(self._open.values()):
            if operation.released_at and not operation.call.background:
                operation.join()

    def record(self) -> tuple[tuple[CollectiveEvent, ...], int]:
        """The events since `begin`, and how many more were dropped."""
        with self.lock:
            unmatched = [self._event(each) for each in self._open.values() if not each.call.background]
            events = sorted([*self._events, *unmatched], key=lambda event: event.start)
            return tuple(events), self._event_count - len(self._events)

    def finish(self, call_id: int, error: str | None = None) -> None:
        with self.lock:
            if operation := self._open.pop(call_id, None):
                operation.error = error
                if operation.call.signature.operation != "new_group":
                    self._events.append(self._event(operation, completed=not error))
                    self._event_count += 1
                operation.complete(error)

    def _event(self, operation: Operation, *, completed: bool = False) -> CollectiveEvent:
        call, now = operation.call, time.monotonic()
        start = max(operation.called_at, self._began_at)
        released = max(operation.released_at or now, start)
        times = (start - self._began_at, released - start, now - released)
        what = (call.signature.operation, call.axis, call.signature.nbytes)
        return CollectiveEvent(self.rank, *what, *times, call.line, completed)

    def _on_go(self, go: Go) -> None:
        call_id, partners = go
        operation = self._open[call_id]
        operation.partners, operation.released_at = partners, time.monotonic()
        if operation.transfer is None:
            self.finish(call_id)
            return
        if partners not in self._carriers:
            generation = self._generations[partners]
            store = dist.PrefixStore(f"carrier/{partners}/{generation}", self.store)
            report = functools.partial(self._report_broken, partners, generation)
            self._carriers[partners] = Carrier(store, self.rank, partners, report)
        self._carriers[partners].carry(operation)

    def _report_broken(self, members: tuple[int, ...], generation: int, reason: str) -> None:
        self._link.send(Broken(members, generation, reason))

    def _on_cancel(self, cancel: Cancel) -> None:
        call_id, reason = cancel
        self._interrupts.stopped |= reason is None
        self.finish(call_id, reason or _CANCELLED)

    def _on_renew(self, renew: Renew) -> None:
        members, failed_on, reason = renew
        self._generations[members] += 1
        self._drop(
            members, f"gloo failed on rank {failed_on}, and may have written part of the result. {reason}"
        )

    def _on_lost(self, lost: Lost) -> None:
        rank, reason = lost
        self._interrupts.stopped = True
        for members in [members for members in self._carriers if rank in members]:
            self._drop(members, reason)

    def _drop(self, members: tuple[int, ...], reason: str) -> None:
        if carrier := self._carriers.pop(members, None):
            carrier.retire()
        for operation in list(self._open.values()):
            if operation.released_at and operation.partners == members:
                self.finish(operation.call.id, reason)
