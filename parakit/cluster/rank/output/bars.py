"""tqdm's bars: live while they run, and afterwards one line with no times in it."""

from __future__ import annotations

import io
import sys
from typing import Any

from tqdm.std import tqdm

from parakit.cluster.protocol.messages import Output
from parakit.cluster.rank.output import notebook_bars
from parakit.cluster.rank.output.capture import Capture

_FINISHED = "{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}"
_FINISHED_WITHOUT_TOTAL = "{desc}{n_fmt}{unit}{postfix}"


def redirect_bars(capture: Capture) -> None:
    """Takes over the drawing of every bar that would write to this rank's stdout or stderr."""
    sys.modules["tqdm.notebook"] = vars(sys.modules["tqdm"])["notebook"] = notebook_bars
    display, clear, close = tqdm.display, tqdm.clear, tqdm.close

    def is_ours(bar: Any) -> bool:
        return getattr(bar, "fp", None) in capture.streams and not capture.link.is_forked

    def display_live(bar: Any, msg: str | None = None, pos: int | None = None) -> bool:
        if not is_ours(bar):
            return display(bar, msg, pos)
        with capture.lock:
            capture.bars[id(bar)] = str(bar)
        return True

    def clear_elsewhere(bar: Any, nolock: bool = False) -> None:
        if not is_ours(bar):
            clear(bar, nolock)

    def close_with_line(bar: Any) -> None:
        if is_ours(bar) and not bar.disable:
            with capture.lock:
                capture.bars.pop(id(bar), None)
            if bar.leave:
                capture.add(Output("stderr", _last_line(bar)))
            bar.fp, bar.sp = io.StringIO(), lambda _: None
        close(bar)

    tqdm.display, tqdm.clear, tqdm.close = display_live, clear_elsewhere, close_with_line


def _last_line(bar: Any) -> str:
    fields = {**bar.format_dict, "elapsed": 0, "rate": None, "ncols": None}
    if not bar.total and bar.desc:
        fields["prefix"] = f"{bar.desc.removesuffix(': ')}: "
    return bar.format_meter(**{**fields, "bar_format": _FINISHED if bar.total else _FINISHED_WITHOUT_TOTAL})
