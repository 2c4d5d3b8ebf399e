"""The background saves of this process that have not ended."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache

_SAVES: set[Future[None]] = set()

# A forked process, such as a data loader's worker, has none of the threads that would end them.
os.register_at_fork(after_in_child=_SAVES.clear)


def wait_for_saves() -> None:
    """Waits for every save in flight, whatever its result."""
    wait(_SAVES.copy())


def track(save: Future[None]) -> None:
    _wait_at_exit()
    _SAVES.add(save)
    save.add_done_callback(_SAVES.discard)


@cache
def _wait_at_exit() -> None:
    # Python closes all thread pools before it joins threads, and the clients of object stores need theirs.
    # Only this hook runs earlier, and only if it is registered after that of the pools.
    with suppress(RuntimeError):  # The program is already ending.
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(wait_for_saves)  # type: ignore[attr-defined]
