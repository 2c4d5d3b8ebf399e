"""Between tensors, on any device and with any strides, and the plain bytes of a file."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Any

import numpy as np
import torch

from parakit.checkpoint.io.fetching import Sink, bytes_of, raw_dtype
from parakit.checkpoint.io.streams import SLAB_BYTES, Batches, batched, slabs
from parakit.geometry.box import Box

_CARRIERS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_thread = threading.local()


def as_raw(tensor: torch.Tensor) -> np.ndarray:
    """The memory of a CPU tensor as an array of raw elements."""
    size = tensor.element_size()
    if size in _CARRIERS:
        return tensor.view(_CARRIERS[size]).numpy()
    return tensor.detach().numpy().view(raw_dtype(size))


def as_tensor(raw: np.ndarray, dtype: str) -> torch.Tensor:
    """The memory of an array of raw elements as a tensor."""
    return torch.from_numpy(
        raw.view(raw_dtype(raw.itemsize) if raw.itemsize in _CARRIERS else np.complex128)
    ).view(getattr(torch, dtype))


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the bits in this process's memory are the tensor's values."""
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def host_buffer(nbytes: int, *, pinned: bool) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def region(buffer: torch.Tensor, start: int, dtype: torch.dtype, shape: Iterable[int]) -> torch.Tensor:
    """Part of a buffer of bytes as a tensor."""
    sizes = tuple(shape)
    return buffer[start : start + math.prod(sizes) * dtype.itemsize].view(dtype).view(sizes)


class Lane:
    """Copies between one device and two reused host buffers: one is in flight while I/O uses the other.

    On CUDA the buffers are pinned and the copies run on a side stream; elsewhere they simply block.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, is_cuda = device, device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if is_cuda else None
        self._buffers = [host_buffer(SLAB_BYTES, pinned=is_cuda) for _ in range(2)]
        self._events: list[Any] = [None, None]
        self._turn = self._used = 0

    @classmethod
    def of(cls, device: torch.device) -> Lane:
        """This thread's lane to a device, ordered after the work that is already queued there."""
        lanes = vars(_thread).setdefault("lanes", {})
        lane = lanes.get(device) or lanes.setdefault(device, cls(device))
        lane.finish()
        if lane._stream is not None:
            lane._stream.wait_stream(torch.cuda.current_stream(device))
        return lane

    def download(self, tensors: Iterable[torch.Tensor]) -> Batches:
        """The bytes of these tensors, each in row-major order."""
        ready: list[memoryview] = []
        queued: list[memoryview] = []
        for tensor in tensors:
            for box in slabs(Box.whole(tensor.shape), tensor.element_size()):
                part = tensor[box.slices]
                if self._used + part.nbytes > SLAB_BYTES:
                    self._switch()
                    yield from batched(ready)
                    ready, queued = queued, []
                host = self._reserve(part.dtype, part.shape)
                with self._side():
                    host.copy_(part, non_blocking=self._stream is not None)
                queued.append(bytes_of(as_raw(host)))
        self.finish()
        yield from batched(ready + queued)

    def upload(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Starts to copy at most one window of values. Their memory is free again at once."""
        if self._used + values.nbytes > SLAB_BYTES:
            self._switch()
        host = self._reserve(values.dtype, values.shape).copy_(values)
        with self._side():
            target.copy_(host.to(self._device, non_blocking=self._stream is not None))

    def finish(self) -> None:
        """Waits for every copy."""
        if self._stream is not None:
            self._stream.synchronize()
        self._used = 0

    def _reserve(self, dtype: torch.dtype, shape: Iterable[int]) -> torch.Tensor:
        host = region(self._buffers[self._turn], self._used, dtype, shape)
        self._used += -(-host.nbytes // 16) * 16
        return host

    def _switch(self) -> None:
        """Turns to the other buffer, once its last copies have finished."""
        self._events[self._turn] = self._stream and self._stream.record_event()
        self._turn, self._used = 1 - self._turn, 0
        if self._events[self._turn] is not None:
            self._events[self._turn].synchronize()

    def _side(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


def stream_of(tensors: Iterable[torch.Tensor], position: int = 0) -> Batches:
    """The bytes of these tensors, each in row-major order. Only what needs a copy gets one."""

    def lane_device(tensor: torch.Tensor) -> torch.device | None:
        return None if is_plain_memory(tensor) and tensor.is_contiguous() else tensor.device

    for device, run in groupby(tensors, lane_device):
        if device is None:
            yield from batched((bytes_of(as_raw(tensor)) for tensor in run), position)
        else:
            yield from Lane.of(device).download(run)


class Sinks:
    """Makes the sinks of one load. Leaving the `with` block waits for their copies."""

    def __init__(self) -> None:
        self._lanes: dict[torch.device, Lane] = {}

    def into(self, tensor: torch.Tensor, saved_dtype: str) -> Sink:
        if is_plain_memory(tensor) and tensor.dtype is getattr(torch, saved_dtype):
            return as_raw(tensor)
        if not tensor.is_cpu and tensor.device not in self._lanes:
            self._lanes[tensor.device] = Lane.of(tensor.device)
        return _CopyingSink(tensor.detach(), saved_dtype, self._lanes.get(tensor.device))

    def __enter__(self) -> Sinks:
        return self

    def __exit__(self, *exception: object) -> None:
        for lane in self._lanes.values():
            lane.finish()


class _CopyingSink:
    def __init__(self, tensor: torch.Tensor, saved_dtype: str, lane: Lane | None) -> None:
        self._tensor, self._saved_dtype, self._lane = tensor, saved_dtype, lane

    def __setitem__(self, index: Any, raw: np.ndarray) -> None:
        target, values = self._tensor[index], as_tensor(raw, self._saved_dtype)
        with torch.inference_mode(target.is_inference()):
            if self._lane is None:
                target.copy_(values)
            else:
                self._lane.upload(target, values)
