"""Where an object that keeps state during a training step offers to drop it after a fault."""

import weakref
from typing import Protocol


class Resettable(Protocol):
    def reset_after_fault(self) -> None:
        """Forgets the step in progress, without any collective. Raises if that cannot be done."""


_registered: weakref.WeakValueDictionary[int, Resettable] = weakref.WeakValueDictionary()


def reset_after_fault(owner: Resettable) -> None:
    """Has a Cluster call `owner.reset_after_fault()` after a broken step, for as long as `owner` lives."""
    _registered[id(owner)] = owner


def run_resets() -> None:
    """Resets every registered object."""
    for owner in list(_registered.values()):
        owner.reset_after_fault()
