"""Objects that hold half-finished communication, and must be reset after a rank has failed."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Resettable(Protocol):
    """Something that a failed step leaves in a state from which the next step would go wrong."""

    def reset_after_fault(self) -> None:
        """Forgets the step in progress, without communicating."""


_REGISTERED: weakref.WeakValueDictionary[int, Resettable] = weakref.WeakValueDictionary()
_SERIALS = itertools.count()


def register(subject: Resettable) -> None:
    """Has `reset_after_fault` reset this object, for as long as it lives."""
    _REGISTERED[next(_SERIALS)] = subject


def reset_after_fault() -> None:
    """Resets every registered object. Call it on each rank once the process groups work again."""
    for subject in list(_REGISTERED.values()):
        subject.reset_after_fault()


_SAVING = ContextVar("saving", default=False)


@contextmanager
def saving() -> Iterator[None]:
    """Marks the collectives of a save, which a cluster that refuses to train allows if the state is sound."""
    token = _SAVING.set(True)
    try:
        yield
    finally:
        _SAVING.reset(token)


def is_saving() -> bool:
    return _SAVING.get()
