"""A progress bar for bytes, which appears only when the work takes long."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any, Self

_DELAY = 2.0
_INTERVAL = 0.2


class Progress:
    """`show` is True for a bar at once, False for none, and None for one after two seconds, if watched."""

    def __init__(self, label: str, total: int, show: bool | None) -> None:
        self._label, self._total, self._leave = label, total, bool(show)
        self._done, self._lock = 0, threading.Lock()
        self._bar: Any = None
        if show is None and _is_watched():
            self._due = time.monotonic() + _DELAY
        else:
            self._due = 0.0 if show else float("inf")

    def add(self, count: int) -> None:
        """Any thread may call this."""
        with self._lock:
            self._done += count
            if time.monotonic() >= self._due:
                self._draw()

    def _draw(self) -> None:
        if self._bar is None:
            from tqdm.auto import tqdm

            options = {"unit": "B", "unit_scale": True, "leave": self._leave}
            self._bar = tqdm(desc=self._label, total=self._total, initial=self._done, **options)
        self._bar.update(self._done - self._bar.n)
        self._due = time.monotonic() + _INTERVAL

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._draw()
            self._bar.close()


def _is_watched() -> bool:
    """Whether this is a terminal, a notebook or one of its ranks, rather than a job with a log file."""
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and ipython.get_ipython() is not None
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
