"""A rank's threads: the cluster's own, and the user's."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from parakit.tensors.collector import collector_paused
from parakit.tensors.compat import steps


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
    is_backward = thread.name.startswith("Dummy-") and steps.in_backward()
    return thread is not threading.main_thread() and not is_backward


class Origins:
    """Which cell set each thread to work. If that cell fails, the thread may have no partners."""

    def __init__(self) -> None:
        self._cell = 0
        self._earlier: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()

    def begin(self, cell: int) -> None:
        for thread in user_threads():
            if _waits_for_work(thread):
                self._earlier.pop(thread, None)
            else:
                self._earlier.setdefault(thread, self._cell)
        self._cell = cell

    def current(self) -> int:
        """The cell of this thread, or 0 for a background save, which starts on all ranks or on none."""
        thread = threading.current_thread()
        return 0 if thread.name == "parakit-save" else self._earlier.get(thread, self._cell)


def _waits_for_work(thread: threading.Thread) -> bool:
    """Whether this is an idle worker of a ThreadPoolExecutor, which the next cell may use afresh."""
    with collector_paused():  # See frames.main_threads_line.
        frame = sys._current_frames().get(thread.ident or 0)
        name = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name)
    return name == ("concurrent.futures.thread", "_worker")
