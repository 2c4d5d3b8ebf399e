"""Gives the code around the blocks the same numbers from Python's and NumPy's generators on every stage."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def _states() -> bytes:
    kind, key, *rest = np.random.get_state()
    return pickle.dumps((random.getstate(), (kind, np.asarray(key).tobytes(), *rest)))


def _set(states: bytes) -> None:
    python, (kind, key, place, has_normal, normal) = pickle.loads(states)
    random.setstate(python)
    np.random.set_state((kind, np.frombuffer(key, np.uint32), place, has_normal, normal))


class Draws:
    """`start` is the state in which this microbatch began, if a stage so far has drawn from it."""

    def __init__(self, start: bytes | None) -> None:
        self.start = start

    @contextmanager
    def repeated(self, *, leads: bool) -> Iterator[None]:
        """Around a stage's forward pass. The rank that `leads` has the first stage, and keeps its state."""
        own, given = _states(), self.start
        if given is not None:
            _set(given)
        try:
            yield
        finally:
            if given is None and _states() != own:
                self.start = own
            elif given is not None and leads:
                _set(own)
