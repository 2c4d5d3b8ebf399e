"""Where a cell's output goes: into a notebook, or onto a terminal."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from parakit.cluster.display.live_text import bar_lines, live_text
from parakit.cluster.display.transcript import Folded, Transcript, fold, visible
from parakit.cluster.protocol.cell_names import current_shell

_LIVE_OUTPUTS = 200
_FOLDING_SECONDS = 1.0
_TERMINAL_STATUS_SECONDS = 30.0


def screen_for(transcript: Transcript) -> NotebookScreen | TerminalScreen:
    in_kernel = getattr(current_shell(), "kernel", None) is not None
    return NotebookScreen(transcript) if in_kernel else TerminalScreen(transcript)


class NotebookScreen:
    """A live view while the cell runs. When it ends the view is emptied, and the folded output written.

    The view starts and ends empty and is filled by updates, so neither a saved notebook nor nbval sees it.
    """

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._views: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._seen = (0, "")

    def refresh(self, status: str) -> None:
        if self._seen == (self._transcript.version, status):
            return
        self._seen = (self._transcript.version, status)
        latest = {rank: visible(each) for rank, each in self._transcript.snapshot(_LIVE_OUTPUTS).items()}
        text = live_text(latest, dict(self._transcript.bars), status)
        self._update("text", {"text/plain": text} if text else {})
        displays = fold({rank: [each for each in outputs if each.data] for rank, outputs in latest.items()})
        self._update("display", (displays[-1].output.data if displays else None) or {})

    def finish(self) -> None:
        from IPython.display import publish_display_data

        for name in self._views:
            self._update(name, {})
        folded = fold({rank: visible(each) for rank, each in self._transcript.snapshot().items()})
        for is_display, run in groupby(folded, lambda each: each.output.kind == "display"):
            if not is_display:
                _write(run)
                continue
            for each in run:
                print(each.label, flush=True)
                publish_display_data(each.output.data, each.output.metadata)

    def _update(self, name: str, data: dict[str, Any]) -> None:
        from IPython.display import display

        handle, shown = self._views.get(name, (None, {}))
        if data != shown:
            handle = handle or display({}, raw=True, display_id=True)
            handle.update(data, raw=True)
            self._views[name] = (handle, data)


class TerminalScreen:
    """Prints lines as they come, after a moment in which the other ranks can send the same ones."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._printed: Counter[int] = Counter()
        self._due: float | None = None
        self._status_at = time.monotonic() + _TERMINAL_STATUS_SECONDS
        self._live, self._version = "", 0

    def refresh(self, status: str) -> None:
        now = time.monotonic()
        if self._due is None:
            self._due = now + _FOLDING_SECONDS if self._transcript.version > self._version else None
        elif now >= self._due:
            self.finish()
        if sys.stderr.isatty():
            self._redraw(bar_lines(dict(self._transcript.bars)) + status)
        elif "waiting" in status and now >= self._status_at:
            self._status_at = now + _TERMINAL_STATUS_SECONDS
            print(status, file=sys.stderr, flush=True)

    def finish(self) -> None:
        self._redraw("")
        self._version = self._transcript.version
        fresh = {rank: each[self._printed[rank] :] for rank, each in self._transcript.snapshot().items()}
        self._printed.update({rank: len(each) for rank, each in fresh.items()})
        self._due = None
        _write(each for each in fold(fresh) if each.output.kind != "clear")

    def _redraw(self, text: str) -> None:
        text = "".join(f"{line}\n" for line in text.splitlines())
        if text != self._live:
            erase = "\x1b[F\x1b[2K" * self._live.count("\n")
            # Lines must not wrap, or the next redraw would erase too few.
            print(f"{erase}\x1b[?7l{text}\x1b[?7h", end="", file=sys.stderr, flush=True)
            self._live = text


def _write(folded: Iterable[Folded]) -> None:
    for is_error, run in groupby(folded, lambda each: each.output.kind == "stderr"):
        stream = sys.stderr if is_error else sys.stdout
        print("".join(each.lines() for each in run), end="", file=stream, flush=True)
