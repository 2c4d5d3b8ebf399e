"""Tells the user, once, of each place where a split activation had to be gathered."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from parakit.sharding.parallel.activations.layouts import Peers
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.compat.subclasses import example_of, is_retracing, traced_stack

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[3]}{os.sep}")
# Taking the last position and growing a cache end a split sequence, as they should after a prompt.
_DECODING = ("select", "slice", "cat")
_reported: set[tuple[str, int]] = set()
_recorders: list[list[Gather]] = []


class GatherWarning(UserWarning):
    """An operation needed a whole activation. The results are right, and the step is slower."""


class Gather(NamedTuple):
    """One gather, and the line outside torch and parakit that led to it."""

    operation: str
    shape: tuple[int, ...]
    filename: str
    line: int
    in_backward: bool


@contextmanager
def recorded_gathers() -> Iterator[list[Gather]]:
    """Lists every gather that an operation causes on this rank, in place of the warnings."""
    _recorders.append([])
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def report_afresh() -> None:
    """Forgets what has been reported, since a new model is about to run."""
    _reported.clear()


def report(operation: str, shape: Sequence[int], peers: Peers) -> None:
    if peers.splits_sequence and operation in _DECODING and not torch.is_grad_enabled() and not in_backward():
        return
    gather = Gather(operation, tuple(map(example_of, shape)), *_users_line(), in_backward())
    for recorder in _recorders:
        recorder.append(gather)
    place = (gather.filename, gather.line)
    # One with no line of its own mostly mirrors one that has been reported.
    if _recorders or place in _reported or (_reported and (gather.in_backward or is_retracing())):
        return
    _reported.add(place)
    where = "in the backward pass" if gather.in_backward else f"at {gather.filename}:{gather.line}"
    advice = (
        "To accept that, filter this warning."
        if peers.splits_sequence
        else "To accept that, use Colwise(axis, gather=True) on the layer before it."
    )
    warnings.warn_explicit(
        f"`{operation}` {where} needs the whole of a split activation of shape {gather.shape}, so the ranks "
        f"gather it{' along the sequence' if peers.splits_sequence else ''}. The results are right, but the "
        f"step is slower. {advice}",
        GatherWarning,
        *place,
    )


def _users_line() -> tuple[str, int]:
    traced = [(frame.filename, frame.lineno or 0) for frame in reversed(traced_stack())]
    running = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    places = traced + running
    return next((place for place in places if not place[0].startswith(_LIBRARIES)), places[-1])
