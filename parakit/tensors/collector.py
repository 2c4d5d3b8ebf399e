"""Keeps Python's cycle collector out of a stretch of code."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A few small objects a tensor set off full collections, which can take longer than a save itself."""
    if not gc.isenabled():  # Whoever paused it, perhaps on another thread, will resume it.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
