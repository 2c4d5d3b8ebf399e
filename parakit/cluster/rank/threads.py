"""A rank's threads: the cluster's own, and the user's."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.threads import LockstepThread

_task = threading.local()


def start_thread(name: str, target: Callable[..., Any], *args: Any) -> None:
    """Starts one of the cluster's own threads, which are known by their names."""
    threading.Thread(target=target, args=args, name=f"parakit-rank-{name}", daemon=True).start()


def user_threads() -> list[threading.Thread]:
    """The living threads that could call a collective on the user's behalf."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.main_thread()
        and not thread.name.startswith(("parakit-rank-", "Dummy-"))
        and not type(thread).__module__.startswith("tqdm")
    ]


def in_background() -> bool:
    """Whether the cell goes on while this thread waits. On a GPU, its backward has a thread of its own."""
    thread = threading.current_thread()
    is_backward = thread.name.startswith("Dummy-") and in_backward()
    return thread is not threading.main_thread() and not is_backward


@functools.cache  # A rank has one.
class Origins:
    """Which cell set each thread to work. If that cell fails, the thread may have no partners."""

    def __init__(self) -> None:
        self._cell = 0
        self._earlier: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()

    def begin(self, cell: int) -> None:
        for thread in user_threads():
            self._earlier.setdefault(thread, self._cell)
        self._cell = cell

    def current(self) -> int:
        """The cell of this thread, or 0 for a background save, which starts on all ranks or on none."""
        thread = threading.current_thread()
        if isinstance(thread, LockstepThread):
            return 0
        return getattr(_task, "cell", self._earlier.get(thread, self._cell))


def submit_with_origin(submit: Callable[..., Any], pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pool's worker serves one cell after another, so each task carries its own."""
    return submit(pool, _run_task, Origins().current(), fn, *args, **kwargs)


def _run_task(cell: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _task.cell = cell
    return fn(*args, **kwargs)
