"""Checks targets that are views of one another: each must end up with its own saved values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.io.streams import slabs
from parakit.checkpoint.state.requests import Request
from parakit.errors import CheckpointError
from parakit.tensors.describe import local_pieces


def check_overlaps(checkpoint: Backend, filled: Mapping[str, Request]) -> None:
    """Reads the tensors whose memory may overlap once more, and raises if one has lost its values."""
    for names in _sharing_memory(filled):
        for name in names:
            if not _holds(checkpoint, name, filled[name].tensor):
                others = ", ".join(repr(filled[other].path) for other in names[:4] if other != name)
                raise CheckpointError(
                    f"{filled[name].path!r} shares memory with {others or 'itself'} in the state, but the "
                    "checkpoint has different values for the shared elements. Give each its own memory, "
                    "or load only one of them."
                )


def _sharing_memory(filled: Mapping[str, Request]) -> Iterator[list[str]]:
    """Sets of names whose stretches of memory overlap, or whose one stretch is too short for it."""
    stretches = sorted([(request.memory, name) for name, request in filled.items() if request.memory])
    names, end = list[str](), (0, 0)
    for (device, start, stop, is_short), name in stretches:
        if is_short:
            yield [name]
        if names and (device, start) < end:
            names.append(name)
            end = max(end, (device, stop))
        else:
            if len(names) > 1:
                yield names
            names, end = [name], (device, stop)
    if len(names) > 1:
        yield names


def _holds(checkpoint: Backend, name: str, tensor: torch.Tensor) -> bool:
    for box, local in local_pieces(tensor):
        for part in slabs(box, max(checkpoint.tensors[name].itemsize, local.itemsize)):
            found = local.detach()[part.relative_to(box).slices]
            saved = checkpoint.read(name, box=part).to(found.device).to(found.dtype)
            if not torch.equal(_bits(found), _bits(saved)):
                return False
    return True


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor).view(-1).view(torch.uint8)
