"""The threads of background saves, and waiting for those that have not ended."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache

from parakit.tensors.threads import LockstepThread

_SAVES: set[Future[None]] = set()

# A forked process, such as a data loader's worker, has none of the threads that would end them.
os.register_at_fork(after_in_child=_SAVES.clear)


def wait_for_saves() -> None:
    """Waits for every save in flight, whatever its result."""
    wait(_SAVES.copy())


def start_save(work: Callable[[], None], beat: Callable[[threading.Thread], None] | None) -> Future[None]:
    """Runs `work` on a thread that the interpreter waits for at exit, and `beat` on another beside it."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            # Nobody may ever ask for the result, and a lost checkpoint must not go unnoticed.
            logging.getLogger("parakit").error("A background save failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    worker = LockstepThread(target=run, name="parakit-save", daemon=False)
    worker.start()
    _wait_at_exit()
    _SAVES.add(future)
    future.add_done_callback(_SAVES.discard)
    if beat is not None:
        threading.Thread(target=beat, args=(worker,), name="parakit-beat", daemon=True).start()
    if not threading.main_thread().is_alive():  # The program is ending, and may not join it any more.
        worker.join()
    return future


@cache
def _wait_at_exit() -> None:
    # Python closes all thread pools before it joins threads, and the clients of object stores need theirs.
    # Only this hook runs earlier, and only if it is registered after that of the pools.
    with suppress(RuntimeError):  # The program is already ending.
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(wait_for_saves)  # type: ignore[attr-defined]
