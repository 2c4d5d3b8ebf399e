"""Where in the user's code a rank is, and its tracebacks in short."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType

import IPython
import torch

import parakit
from parakit.cluster.protocol.cell_names import SOURCE_LABELS
from parakit.cluster.protocol.messages import Failure
from parakit.cluster.rank.interrupts import stack
from parakit.tensors.collector import collector_paused

_PLUMBING = (f"{torch.__path__[0]}{os.sep}", f"{parakit.__path__[0]}{os.sep}")
_CLUSTER = f"{parakit.__path__[0]}{os.sep}cluster{os.sep}"
_IPYTHON = f"{IPython.__path__[0]}{os.sep}"
_LIBRARIES = (*_PLUMBING, sysconfig.get_path("stdlib"), "<frozen")
_CONTEXT_LINES = 2
_MOST_FRAMES = 24
_MOST_SUMMARY_CHARACTERS = 20_000


@functools.cache
def _is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) and "-packages" not in filename


def _is_plumbing(filename: str) -> bool:
    return filename.startswith((*_PLUMBING, _IPYTHON)) or (
        filename.startswith(_LIBRARIES) and "-packages" not in filename
    )


def is_shown(frame: FrameType) -> bool:
    """Whether a short traceback has this frame."""
    return not _is_plumbing(frame.f_code.co_filename)


def serves_the_user(frame: FrameType) -> bool:
    """Whether this is the user's code, or was called by it with none of the cluster's in between."""
    for each in stack(frame):
        if each.f_code.co_filename.startswith((_CLUSTER, _IPYTHON)):
            return False
        if is_shown(each) and each.f_code.co_filename != "<string>":  # Such as a NamedTuple's constructor.
            return True
    return False


def worth_visiting(frames: Sequence[FrameType]) -> list[int]:
    """The places in a stack, outermost first, from the user's first frame on and without the cluster's."""
    files = [frame.f_code.co_filename for frame in frames]
    # A local rank's outermost frame is the command that started its fork server.
    shown = (
        index for index, frame in enumerate(frames) if is_shown(frame) and (index or files[0] != "<string>")
    )
    places = range(next(shown, len(frames)), len(frames))
    return [index for index in places if not files[index].startswith((_CLUSTER, _IPYTHON))]


def short_name(filename: str) -> str:
    """A cell's name, or a file's path from the folder that it was imported from."""
    if filename in SOURCE_LABELS:
        return SOURCE_LABELS[filename]
    roots = [root for root in (*sys.path, os.path.dirname(parakit.__path__[0])) if root]
    inside = [filename.removeprefix(root.rstrip(os.sep) + os.sep) for root in roots]
    return min(inside, key=len)


@functools.lru_cache(maxsize=4096)
def _place(filename: str, number: int) -> tuple[str, str]:
    return f"{short_name(filename)}, line {number}", linecache.getline(filename, number).strip()[:200]


def users_line(frame: FrameType | None) -> tuple[str, str] | None:
    """The innermost line on this stack that the user wrote: where it is, and its source."""
    for each in stack(frame):
        if _is_users(each.f_code.co_filename):
            return _place(each.f_code.co_filename, each.f_lineno or 0)
    return None


def main_threads_line() -> tuple[str, str] | None:
    """`users_line` of the main thread, asked from another."""
    # Python 3.11 may collect while it makes a frame object. That lets the main thread free the frame.
    with collector_paused():
        return users_line(sys._current_frames().get(threading.main_thread().ident or 0))


def stack_of(thread: threading.Thread) -> str:
    """Where another thread is: the frames of a short traceback, and the call into torch that they lead to."""
    with collector_paused():
        frames = list(stack(sys._current_frames().get(thread.ident or 0)))[::-1]
        visited = worth_visiting(frames)
        shown = [index for index in visited if is_shown(frames[index])]
        deeper = [index for index in visited if index > shown[-1]]
        places = [(frames[index].f_code, frames[index].f_lineno) for index in shown + deeper[:1]]
        del frames
    return "\n".join(
        _frame(traceback.FrameSummary(code.co_filename, number, code.co_name), context=0)
        for code, number in places[-_MOST_FRAMES:]
    )


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An exception, and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def describe(error: BaseException) -> Failure:
    """An exception in words that are the same on every run."""
    blocks = [_frames(error)]
    for cause in list(causes(error))[1:4]:
        blocks += [f"It followed {summary(cause)}", _frames(cause)]
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    line = "at {}: {}".format(*_place(own[-1].filename, own[-1].lineno or 0)) if own else "outside the cell"
    whole = "".join(traceback.format_exception(error))
    return Failure(
        summary(error),
        "\n\n".join(filter(None, blocks)),
        whole,
        line,
        error.name if isinstance(error, NameError) else None,
    )


def summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)
    if isinstance(error, SyntaxError):  # Its position comes before its name.
        lines = sorted(lines, key=lambda line: line.startswith(" "))
    text = "".join(lines).strip().removeprefix(f"{type(error).__module__}.")
    return text if len(text) <= _MOST_SUMMARY_CHARACTERS else f"{text[:_MOST_SUMMARY_CHARACTERS]} ..."


def _frames(error: BaseException) -> str:
    """The frames of the user and of other libraries. Not Python's, IPython's, torch's or ours."""
    frames = traceback.extract_tb(error.__traceback__)
    blocks = [_frame(frame) for frame in frames if not _is_plumbing(frame.filename)]
    if len(blocks) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        blocks[half:-half] = ["  ..."]
    return "\n".join(blocks)


def _frame(frame: traceback.FrameSummary, context: int = _CONTEXT_LINES) -> str:
    number = frame.lineno or 0
    function = "" if frame.name == "<module>" else f", in {frame.name}"
    reach = context if _is_users(frame.filename) else 0
    lines = [f"  {short_name(frame.filename)}, line {number}{function}"]
    for each in range(max(1, number - reach), number + reach + 1):
        if source := linecache.getline(frame.filename, each).rstrip():
            lines.append(f"  {'-->' if each == number else '   '} {each:>3}  {source[:200]}")
    return "\n".join(lines)
