"""Small, reused host buffers through which tensors pass that a file cannot read or write in place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from parakit.checkpoint.io.streams import Batches, batched, slabs
from parakit.geometry.box import Box

BUFFER_BYTES = 4 << 20
_MOST_KEPT = 8


def region(buffer: torch.Tensor, start: int, dtype: torch.dtype, shape: Iterable[int]) -> torch.Tensor:
    """Part of a buffer of bytes as a tensor."""
    sizes = tuple(shape)
    return buffer[start : start + math.prod(sizes) * dtype.itemsize].view(dtype).view(sizes)


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """A copy to the host that does not block would change a lazy sign before the values have arrived."""
    return tensor.resolve_conj().resolve_neg()


class Bounce:
    """Copies between one device and two host buffers: one is in flight while I/O uses the other.

    On CUDA the buffers are pinned and the copies run on a stream of their own, so the caller must have
    waited for earlier work on the tensors. Elsewhere the copies simply block.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        with torch.inference_mode(False), self._on_stream():
            pinned = self._stream is not None
            self._buffers = torch.empty(2, BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._arrays = self._buffers.numpy()
        self._events: list[Any] = [None, None]
        self._turn = self._used = 0

    def download(self, tensors: Iterable[torch.Tensor]) -> Batches:
        """The bytes of these tensors, each in row-major order."""
        ready: list[memoryview] = []
        queued: list[memoryview] = []
        for tensor in tensors:
            for box in slabs(Box.whole(tensor.shape), tensor.element_size(), BUFFER_BYTES):
                part = tensor[box.slices]
                if self._used + part.nbytes > BUFFER_BYTES:
                    self._switch()
                    yield from batched(ready)
                    ready, queued = queued, []
                host, array = self._reserve(part.dtype, part.shape)
                with self._on_stream():
                    host.copy_(resolved(part), non_blocking=self._stream is not None)
                queued.append(array.data)
        self.finish()
        yield from batched(ready + queued)

    def upload(self, target: torch.Tensor, raw: np.ndarray, dtype: torch.dtype) -> None:
        """Starts to copy raw elements that fit one buffer. Their memory is free again at once."""
        if self._used + raw.nbytes > BUFFER_BYTES:
            self._switch()
        host, array = self._reserve(dtype, raw.shape)
        np.copyto(array.view(raw.dtype).reshape(raw.shape), raw)
        with self._on_stream():
            target.copy_(host, non_blocking=self._stream is not None)

    def finish(self) -> None:
        """Waits for every copy."""
        if self._stream is not None:
            self._stream.synchronize()
        self._used = 0

    def _reserve(self, dtype: torch.dtype, shape: Iterable[int]) -> tuple[torch.Tensor, np.ndarray]:
        start = self._used
        host = region(self._buffers[self._turn], start, dtype, shape)
        self._used += -(-host.nbytes // 16) * 16
        return host, self._arrays[self._turn, start : start + host.nbytes]

    def _switch(self) -> None:
        """Turns to the other buffer, once its last copies have finished."""
        self._events[self._turn] = self._stream and self._stream.record_event()
        self._turn, self._used = 1 - self._turn, 0
        if self._events[self._turn] is not None:
            self._events[self._turn].synchronize()

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        # A new thread is on GPU 0. Going back to its stream there would claim memory on that GPU.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield


_idle: dict[torch.device, list[Bounce]] = defaultdict(list)


def take(device: torch.device) -> Bounce:
    """A bounce that no other thread uses."""
    try:
        return _idle[device].pop()
    except IndexError:
        return Bounce(device)


def give_back(device: torch.device, bounce: Bounce) -> None:
    bounce.finish()
    if len(_idle[device]) < _MOST_KEPT:
        _idle[device].append(bounce)


@contextmanager
def borrowed(device: torch.device) -> Iterator[Bounce]:
    bounce = take(device)
    try:
        yield bounce
    finally:
        give_back(device, bounce)
