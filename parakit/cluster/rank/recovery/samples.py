"""Remembering a tensor cheaply, to tell later whether it has changed."""

from __future__ import annotations

import weakref
import zlib
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from parakit.tensors.compat import steps
from parakit.tensors.compat.dtensor import local_tensor

_SAMPLE_SIZE = 256


class Mark(NamedTuple):
    """A tensor as it was."""

    tensor: weakref.ref[Tensor]
    version: int
    values: Tensor | None  # A write through `.data` leaves the version as it is.

    @classmethod
    def of(cls, tensor: Tensor) -> Mark:
        return cls(weakref.ref(tensor), steps.version_of(tensor), sample(tensor))


def sample(tensor: Tensor | None) -> Tensor | None:
    """Evenly spaced elements of what this rank holds, if they can be read. It does not wait for a GPU."""
    with suppress(RuntimeError):  # Such as after a CUDA error. Looking on must not end the rank.
        local = None if tensor is None or steps.is_tracing() else local_tensor(tensor)
        if local is not None and steps.is_readable(local) and local.numel():
            local = local.detach() if local.is_contiguous() else local.detach().permute(local.dim_order())
            spaced = local.reshape(-1)[:: local.numel() // _SAMPLE_SIZE | 1]
            return spaced.clone(memory_format=torch.contiguous_format)
    return None


def digest(values: Tensor | None) -> int | None:
    """A checksum of a sample's bits, under which NaN equals NaN."""
    with suppress(RuntimeError):
        return None if values is None else zlib.crc32(values.cpu().view(torch.uint8).numpy().data)
    return None


def gradient_of(tensor: Tensor) -> Tensor | None:
    """Without the warning that torch gives for a tensor that is no leaf."""
    return tensor.grad if tensor.is_leaf else None
