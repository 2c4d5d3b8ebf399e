"""The two ways in which a released call moves its data: through host memory by gloo, or by NCCL."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from parakit.cluster.rank.collectives.staging import Staging, leaves

# Calls a stock group with the arguments, and returns its handle if it has one.
Start = Callable[..., Any]
_MOMENT = timedelta(milliseconds=50)


class HostTransfer:
    """The call is complete when its results are in place. `is_quick` if gloo's handle heeds a time limit."""

    backend, device = "gloo", None

    def __init__(
        self, start: Start, arguments: tuple[Any, ...], written: list[Tensor], is_quick: bool
    ) -> None:
        self._start, self._staging, self.is_quick = start, Staging(arguments, written), is_quick
        self._work: Any = None

    def launch(self, group: Any) -> None:
        self._work = self._start(group, *self._staging.arguments)

    def land(self, *, at_once: bool) -> None:
        if self._work:
            self._work.wait(*[_MOMENT] if at_once else [])
        self._staging.copy_back()


class DeviceTransfer:
    """The call is complete when it is launched. As in torch, a stream waits for it, not the host."""

    def __init__(
        self,
        start: Start,
        arguments: tuple[Any, ...],
        written: list[Tensor],
        is_quick: bool,
        backend: str,
        device: torch.device,
    ) -> None:
        self.backend, self.device, self.is_quick = backend, device, is_quick
        self._start = start
        self._work: Any = None
        self._copied: Any = None
        self._streams = torch.get_device_module(device)
        self._caller = threading.get_ident()
        self._staging = Staging(arguments, written, on_device=True)
        # The partners may come late, by when the caller's stream holds work that this must not wait for.
        self._called = self._streams.current_stream(device).record_event()

    def launch(self, group: Any) -> None:
        if threading.get_ident() == self._caller:
            self._launch(group)
        else:
            self._streams.set_device(self.device)  # A new thread is on GPU 0, and would claim memory there.
            stream = _side_stream(self.device, threading.get_ident())
            stream.wait_event(self._called)
            with self._streams.stream(stream):
                self._launch(group)

    def _launch(self, group: Any) -> None:
        self._work = self._start(group, *self._staging.arguments)
        if self._staging.has_copies:
            self.join()
            self._staging.copy_back()
            self.keep_for_this_stream()
            self._copied = self._streams.current_stream(self.device).record_event()

    def land(self, *, at_once: bool) -> None:
        pass

    def is_done(self) -> bool:
        return (not self._work or self._work.is_completed()) and (not self._copied or self._copied.query())

    def join(self) -> None:
        """Has the current stream wait for the results."""
        if self._work:
            self._work.wait()
        if self._copied:
            self._streams.current_stream(self.device).wait_event(self._copied)

    def keep_for_this_stream(self) -> None:
        """Tells the allocator that a stream other than the caller's uses the tensors."""
        for tensor in leaves(self._staging.arguments):
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream(tensor.device))


Transfer = HostTransfer | DeviceTransfer


@functools.lru_cache(maxsize=64)
def _side_stream(device: torch.device, thread: int) -> Any:
    return torch.get_device_module(device).Stream()
