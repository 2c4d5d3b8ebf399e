"""A rank's collectives, from the call to the result."""

from __future__ import annotations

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

from parakit.cluster.protocol.collectives import Call, Lost, Renew, Route, Signature, Spoiled
from parakit.cluster.protocol.record import CollectiveEvent
from parakit.cluster.rank.collectives.carrier import Carrier, Connection
from parakit.cluster.rank.collectives.meetings import Meetings
from parakit.cluster.rank.collectives.transfers import DeviceTransfer, Transfer
from parakit.cluster.rank.frames import main_threads_line, users_line
from parakit.cluster.rank.interrupts import Interrupts, atomic
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.solitude import refuse_if_alone
from parakit.cluster.rank.threads import Origins, in_background, start_thread
from parakit.errors import ParakitError
from parakit.tensors.compat import steps
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.compat.c10d import PythonWork, wait_first
from parakit.tensors.recovery import is_saving

_Timing = tuple[Call, float, float, float, bool]
_MOST_EVENTS = 10_000
_CANCELLED = "This collective never ran: its cell failed first."


class Operation(PythonWork):
    """The handle of one call. Waiting for it is waiting for a lock, from which a rank can be freed."""

    def __init__(self, owner: Operations, call: Call, transfer: Transfer | None, results: list[Any]) -> None:
        super().__init__()
        self.call, self.partners = call, call.members
        self.called_at, self.released_at = time.monotonic(), 0.0
        self.error: str | None = None
        self.connection: Connection | None = None
        self.reserved: Carrier | None = None  # on which its caller is to run it
        self.caller: int | None = threading.get_ident()  # while that thread could run it
        self.transfer, self._owner, self._results = transfer, owner, results
        self.on_device = transfer if isinstance(transfer, DeviceTransfer) else None
        self._inference = torch.is_inference_mode_enabled()
        self._done, self._latch = False, threading.Lock()
        self._latch.acquire()
        self._futures: list[torch.futures.Future[None]] = []

    def launch(self, group: Any) -> None:
        if transfer := self.transfer:
            with torch.inference_mode() if self._inference else torch.no_grad():
                transfer.launch(group)

    def land(self, *, at_once: bool = False) -> None:
        if transfer := self.transfer:
            transfer.land(at_once=at_once)
        self._owner.finish(self.call.id)

    def lands_at_once(self) -> bool:
        try:
            self.land(at_once=True)
        except Exception:  # If that was no time-out, `land` raises it again.
            return False
        return True

    def timing(self, completed: bool) -> _Timing:
        return self.call, self.called_at, self.released_at, time.monotonic(), completed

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
        if self.on_device:
            self.on_device.join()
        return True

    def wait_quietly(self) -> None:
        """Waits for the end and raises no error of this call's: its future does."""
        if not self._done:
            self._owner.block_on(self)

    def get_future(self) -> torch.futures.Future[Any]:
        gpus = [self.on_device.device] if self.on_device and self.on_device.device.type == "cuda" else []
        start: torch.futures.Future[None] = torch.futures.Future(devices=list(gpus))
        # Only a callback that raises gives a future which C++ sees as failed. With `set_exception`, DDP
        # would take the exception for a tensor and crash.
        future = start.then(self._deliver)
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

    def _deliver(self, _: Any) -> list[Any]:
        self.wait()
        if self.on_device:
            self.on_device.keep_for_this_stream()
        return self._results

    def is_completed(self) -> bool:
        return self._done and (not self.on_device or self.on_device.is_done())

    def is_success(self) -> bool:
        return self._done and not self.error

    def exception(self) -> Exception | None:
        return ParakitError(self.error) if self.error else None

    def result(self) -> list[torch.Tensor]:
        return self._results

    def source_rank(self) -> int:
        return self.call.members.index(self.partners[0])


class Operations:
    """Takes calls to their meetings, hands the released ones to carriers, and keeps the record."""

    def __init__(self, link: Link, interrupts: Interrupts, store: dist.Store) -> None:
        self.rank, self.store = 0, store
        self.lock = threading.RLock()
        self.communicated = False  # since the last optimizer step
        self._link, self._interrupts = link, interrupts
        self._main_thread = threading.main_thread().ident
        self._serials, self._origins = itertools.count(), Origins()
        self._open: dict[int, Operation] = {}
        self._connections: dict[Route, Connection] = {}  # by their first route
        self._retired: list[Connection] = []  # whose earlier calls may still be in the GPU's queue
        self._generations: Counter[Route] = Counter()
        self._events: deque[_Timing] = deque(maxlen=_MOST_EVENTS)
        self._event_count, self._began_at = 0, time.monotonic()
        self.meetings = Meetings(link, self.lock, self._on_release, self._on_cancel)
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
        refuse_if_alone()
        if self._link.is_forked:
            raise ParakitError(
                "A process forked from a rank, such as a DataLoader worker, cannot communicate."
            )
        on_main = threading.get_ident() == self._main_thread
        background = not on_main and in_background()
        found = users_line(sys._getframe(2)) if on_main or background else main_threads_line()
        line = found or ("a background thread" if background else "a library call", "")
        cell = self._origins.current() if background else 0
        call = Call(self.rank, next(self._serials), signature, *group, *line, background, cell, is_saving())
        operation = self._open[call.id] = Operation(self, call, transfer, results)
        if not (transfer and transfer.is_quick and (blocking or operation.on_device)):
            operation.caller = None
        self.communicated |= not background
        self.meetings.enter(call, blocking=blocking)
        operation.caller = None
        if operation.reserved:
            operation.reserved.run(operation)
        return operation

    def block_on(self, operation: Operation) -> None:
        """Waits without a time limit. The referee hears of it, which is how it sees a deadlock."""
        holds_cell = not (operation.released_at or operation.call.background or in_background())
        try:
            if holds_cell:
                self._note_block(operation.call.id)
            operation.join()
        except BaseException:
            if holds_cell:
                self._note_block(None)
            raise

    @atomic
    def _note_block(self, call_id: int | None) -> None:
        self.meetings.block(call_id)

    def await_launches(self) -> None:
        """Waits until the cell's calls on the GPU are in its queue, where torch puts them at once."""
        for operation in list(self._open.values()):
            if operation.on_device and not operation.call.background:
                operation.wait_quietly()

    @atomic
    def disconnect(self, group: str) -> None:
        """Lets go of a destroyed group's connections. What they have been given still runs."""
        with self.lock:
            for route in [route for route in self._connections if route.group == group]:
                del self._connections[route]
                self._generations[route] += 1

    def exception_for(self, error: str) -> BaseException:
        if error == _CANCELLED and self._interrupts.stopped:
            return self._interrupts.stop()
        return ParakitError(error)

    def begin(self, cell: int) -> None:
        """Starts a new record."""
        self._origins.begin(cell)
        self.meetings.begin_cell()
        with self.lock:
            self._events.clear()
            self._event_count, self._began_at = 0, time.monotonic()

    def settle(self) -> None:
        """Waits for the cell's released operations, so that none writes into a tensor later."""
        for operation in list(self._open.values()):
            if operation.released_at and not operation.call.background:
                operation.join()
        self.meetings.report()
        if torch.cuda.is_initialized():
            try:
                torch.cuda.current_stream().query()
            except RuntimeError as error:  # Such as a failed assertion in a kernel. Nothing mends that.
                self._link.send(Spoiled(f"the GPU has failed: {str(error).splitlines()[0]}."))

    def record(self) -> tuple[tuple[CollectiveEvent, ...], int]:
        """The events since `begin`, and how many more were dropped."""
        with self.lock:
            unmatched = [each.timing(False) for each in self._open.values() if not each.call.background]
            events = sorted(
                (self._event(*each) for each in (*self._events, *unmatched)), key=lambda event: event.start
            )
            return tuple(events), self._event_count - len(self._events)

    def finish(self, call_id: int, error: str | None = None) -> None:
        with self.lock:
            if operation := self._open.pop(call_id, None):
                operation.error = error
                if operation.call.signature.operation != "new_group":
                    self._events.append(operation.timing(not error))
                    self._event_count += 1
                operation.complete(error)

    def _event(
        self, call: Call, called: float, released: float, now: float, completed: bool
    ) -> CollectiveEvent:
        start = max(called, self._began_at)
        released = max(released or now, start)
        times = (start - self._began_at, released - start, now - released)
        what = (call.signature.operation, call.axis, call.signature.nbytes)
        return CollectiveEvent(self.rank, *what, *times, call.line, completed)

    def _on_release(self, call_id: int, partners: tuple[int, ...]) -> None:
        operation = self._open[call_id]
        operation.partners, operation.released_at = partners, time.monotonic()
        if operation.transfer is None:
            self.finish(call_id)
            return
        call = operation.call
        route = Route(operation.transfer.backend, call.group, partners, call.is_point_to_point)
        if route not in self._connections:
            current = route._replace(generation=self._generations[route])
            self._connections[route] = Connection(current, self.rank, self.store, self._link.send)
        operation.connection = self._connections[route]
        carrier = operation.connection.carrier(call.signature.tag if call.is_point_to_point else None)
        if operation.caller == threading.get_ident() and carrier.reserve():
            operation.reserved = carrier
        else:
            carrier.carry(operation)

    def _on_cancel(self, call_id: int, reason: str | None) -> None:
        self._interrupts.stopped |= reason is None
        self.finish(call_id, reason or _CANCELLED)

    def _on_renew(self, renew: Renew) -> None:
        (route, launched, reason), rank = renew
        failure = f"{route.backend} failed on rank {rank}, and may have written part of the result. {reason}"
        with self.lock:
            connection = self._connections.get(route._replace(generation=0))
            if connection and route.backend != "gloo" and connection.launched > launched:
                # Its caller was told of success when it was launched.
                self._link.send(Spoiled(f"a call on the GPU can never end: {failure}"))
            self._drop(lambda each: each == route, failure)

    def _on_lost(self, lost: Lost) -> None:
        self._interrupts.stopped = True
        self._drop(lambda route: lost.rank is None or lost.rank in route.partners, lost.reason)
        while self._retired:
            self._retired.pop().abort()

    def _drop(self, is_lost: Callable[[Route], bool], reason: str) -> None:
        with self.lock:
            for first, connection in list(self._connections.items()):
                if is_lost(connection.route):
                    del self._connections[first]
                    self._generations[first] += 1
                    connection.is_retired = True
                    if connection.route.backend == "nccl":
                        self._retired.append(connection)
            for operation in list(self._open.values()):
                if operation.connection and is_lost(operation.connection.route):
                    self.finish(operation.call.id, reason)
