"""Keeps the chart of a running cell's log up to date."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future, wait
from typing import Any

from parakit.cluster.display.metrics import Metrics
from parakit.cluster.protocol.cell_names import current_shell

_REDRAW_SECONDS = 1.0
# However long the log grows, drawing takes at most this share of the time.
_MOST_SHARE = 0.02


class LiveChart:
    """Outside a notebook it shows the last values, once the cell has ended."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._in_kernel = metrics, getattr(current_shell(), "kernel", None) is not None
        self._handle: Any = None
        self._run: int | None = None
        self._version, self._due = -1, 0.0

    def refresh(self) -> None:
        started = time.monotonic()
        if self._in_kernel and started >= self._due and self._version != self._metrics.version:
            if data := self._draw():
                self._place().update(data, raw=True)
            self._due = started + max(_REDRAW_SECONDS, (time.monotonic() - started) / _MOST_SHARE)

    def finish(self) -> None:
        """Puts the last state below the cell's output, as an ordinary display."""
        if self._handle:
            self._handle.update({}, raw=True)
        if (data := self._draw()) and self._in_kernel:
            from IPython.display import display

            display(data, raw=True)
        elif data:
            print(data["text/plain"], flush=True)

    def follow(self, result: Future[Any]) -> threading.Thread | None:
        """Goes on drawing in the current cell's output, after that cell has returned."""
        if not self._in_kernel:
            return None
        self._place()
        thread = threading.Thread(target=self._follow, args=[result], name="parakit-chart", daemon=True)
        thread.start()
        return thread

    def _follow(self, result: Future[Any]) -> None:
        while not wait([result], _REDRAW_SECONDS / 4).done:
            self.refresh()
        self._due = 0.0
        self.refresh()

    def _place(self) -> Any:
        from IPython.display import display

        self._handle = self._handle or display({}, raw=True, display_id=True)
        return self._handle

    def _draw(self) -> dict[str, str]:
        self._version = self._metrics.version
        self._run = self._metrics.current_run if self._run is None else self._run
        if self._run is None:
            return {}
        from parakit.cluster.display.chart import chart

        return chart(self._metrics, self._run)
