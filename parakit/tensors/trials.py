"""Training steps that only try something out on tensors of their own, such as those of a dry run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IN_TRIAL = ContextVar("in_trial", default=False)


@contextmanager
def trial() -> Iterator[None]:
    """A cluster does not count the backward passes and optimizer steps in here, so one rank may make them."""
    token = _IN_TRIAL.set(True)
    try:
        yield
    finally:
        _IN_TRIAL.reset(token)


def in_trial() -> bool:
    return _IN_TRIAL.get()
