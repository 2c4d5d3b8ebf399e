"""Stopping the user's code, without ever breaking off the cluster's own."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
_ATOMIC: set[CodeType] = set()


class Stopped(KeyboardInterrupt):
    """Frees a rank after a fault elsewhere. Like an interrupt, it passes through `except Exception`."""


def atomic(function: Function) -> Function:
    """Marks a function during which an interrupt must wait. It costs nothing until one comes."""
    _ATOMIC.add(function.__code__)
    return function


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame:
        yield frame
        frame = frame.f_back


class Interrupts:
    """Raises Stopped in the main thread, as soon as that is safe."""

    def __init__(self) -> None:
        self.stopped = False  # The cluster has cut this job short, so any error may only follow from that.
        self.stopped_in: set[CodeType] = set()
        self.in_optimizer_step = self.in_closure = False
        self._wanted: int | None = None  # how many times the user has interrupted
        signal.signal(signal.SIGINT, self._on_signal)

    def reset(self) -> None:
        self.stopped, self.stopped_in, self.in_optimizer_step, self._wanted = False, set(), False, None
        self.in_closure = False

    def end(self) -> bool:
        """Drops an interrupt that came too late. Returns whether the job was cut short."""
        self._wanted = None
        return self.stopped

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the user's code. Only below this frame is Stopped ever raised."""
        return function(*args)

    def request(self, user_interrupts: int) -> None:
        self._wanted = user_interrupts
        self.retry()

    def retry(self) -> None:
        """Signals again, if an interrupt had to wait."""
        if self._wanted is not None:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def check(self) -> None:
        """Raises an interrupt that has been waiting."""
        if self._wanted is not None:
            raise self.stop()

    def stop(self) -> Stopped:
        """The exception to raise. Where it began is noted, in case the user's code swallows it."""
        self.stopped, self._wanted = True, None
        self.stopped_in |= {frame.f_code for frame in stack(sys._getframe())}
        return Stopped()

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        wanted, codes = self._wanted, [each.f_code for each in stack(frame)]
        if wanted is None or Interrupts.run.__code__ not in codes[1:]:
            return
        codes = codes[: codes.index(Interrupts.run.__code__)]  # Below this job there may be a paused one.
        if not codes or not _ATOMIC.isdisjoint(codes):
            return
        if (self.in_optimizer_step and wanted < 2) or (self.in_closure and wanted == 1):
            return
        # A half-imported module can stay broken, and another rank's fault is not worth that.
        if wanted == 0 and any(code.co_filename.startswith("<frozen importlib") for code in codes):
            return
        raise self.stop()
