"""Between tensors, on any device and with any strides, and the plain bytes of a file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import numpy as np
import torch

from parakit.checkpoint.io import bounce
from parakit.checkpoint.io.fetching import Sink, bytes_of, raw_dtype
from parakit.checkpoint.io.streams import Batches, batched
from parakit.checkpoint.io.windows import DeviceSink

_CARRIERS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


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


def stream_of(tensors: Iterable[torch.Tensor], position: int = 0) -> Batches:
    """The bytes of these tensors, each in row-major order. Only what needs a copy gets one."""

    def bounced_from(tensor: torch.Tensor) -> torch.device | None:
        return None if is_plain_memory(tensor) and tensor.is_contiguous() else tensor.device

    for device, run in groupby(tensors, bounced_from):
        if device is None:
            yield from batched((bytes_of(as_raw(tensor)) for tensor in run), position)
        else:
            with bounce.borrowed(device) as buffers:
                yield from buffers.download(run)


class Sinks:
    """Makes the sinks of one load, for any threads to fill. Leaving the `with` block waits for copies."""

    def __init__(self) -> None:
        self._idle: dict[torch.device, list[bounce.Bounce]] = defaultdict(list)

    def into(self, tensor: torch.Tensor, saved_dtype: str) -> Sink:
        if is_plain_memory(tensor) and tensor.dtype is getattr(torch, saved_dtype):
            return as_raw(tensor)
        if tensor.is_cpu:
            return _CopyingSink(tensor.detach(), saved_dtype, None)
        if tensor.is_cuda:  # Work that is queued may still read it.
            torch.cuda.current_stream(tensor.device).synchronize()
        return _UploadingSink(tensor.detach(), saved_dtype, self._idle[tensor.device])

    def __enter__(self) -> Sinks:
        return self

    def __exit__(self, *exception: object) -> None:
        for device, idle in self._idle.items():
            while idle:
                bounce.give_back(device, idle.pop())


class _CopyingSink:
    def __init__(self, tensor: torch.Tensor, saved_dtype: str, idle: list[bounce.Bounce] | None) -> None:
        self._tensor, self._saved_dtype, self._idle = tensor, saved_dtype, idle

    def __setitem__(self, index: Any, raw: np.ndarray) -> None:
        target = self._tensor[index]
        with torch.inference_mode(target.is_inference()):
            if self._idle is None or raw.nbytes > bounce.BUFFER_BYTES:
                target.copy_(as_tensor(raw, self._saved_dtype))
                return
            try:
                buffers = self._idle.pop()
            except IndexError:
                buffers = bounce.take(target.device)
            try:
                buffers.upload(target, raw, getattr(torch, self._saved_dtype))
            finally:
                self._idle.append(buffers)


class _UploadingSink(_CopyingSink, DeviceSink):
    pass
