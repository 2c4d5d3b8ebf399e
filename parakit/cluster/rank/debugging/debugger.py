"""IPython's debugger on a rank, at a breakpoint or after a failure."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist
from IPython.core.debugger import Pdb

from parakit.cluster.protocol.cell_names import SOURCE_LABELS
from parakit.cluster.protocol.debugging import LeftDebugger
from parakit.cluster.rank import frames
from parakit.cluster.rank.interrupts import Interrupts, stack
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.solitude import alone, is_alone
from parakit.errors import ParakitError


class Debugger(Pdb):
    """Shows and steps through the user's code and what that calls, never the cluster's own."""

    def __init__(self, **options: Any) -> None:
        super().__init__(nosigint=True, **options)

    def canonic(self, filename: str) -> str:
        return filename if filename in SOURCE_LABELS else super().canonic(filename)

    def format_stack_entry(self, frame_lineno: tuple[FrameType, int], *args: Any, **kwargs: Any) -> str:
        filename = frame_lineno[0].f_code.co_filename
        text = super().format_stack_entry(frame_lineno, *args, **kwargs)
        return text.replace(filename, frames.short_name(filename), 1)

    def get_stack(self, frame: FrameType | None, traceback: Any) -> tuple[list[Any], int]:
        entries = super().get_stack(frame, traceback)[0]
        shown = [entries[index] for index in frames.worth_visiting([each for each, _ in entries])] or entries
        if frame:
            return shown, next((i for i, (each, _) in enumerate(shown) if each is frame), len(shown) - 1)
        return shown, max(i for i, (each, _) in enumerate(shown) if i == 0 or frames.is_shown(each))

    def hidden_frames(self, stack: list[Any]) -> list[Any]:
        """`up` and `where` pass over torch's frames between the user's, unless `skip_hidden no` was given."""
        shown = [frames.is_shown(frame) for frame, _ in stack]
        hidden = super().hidden_frames(stack)
        return [
            hidden[index] or (not shown[index] and any(shown[index:]) and frame is not self.curframe)
            for index, (frame, _) in enumerate(stack)
        ]

    def stop_here(self, frame: FrameType) -> bool:
        return frames.serves_the_user(frame) and super().stop_here(frame)

    def set_trace(self, frame: FrameType | None = None, **options: Any) -> None:
        assert frame is not None
        # Before Python 3.13 it would stop at the next line, after the rest of this one has run.
        frame.f_trace_opcodes = True
        super().set_trace(frame, **options)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "opcode" and sys.version_info < (3, 13):
            frame.f_trace_opcodes, event = False, "line"
        return super().trace_dispatch(frame, event, arg)

    def cmdloop(self, intro: Any = None) -> None:
        try:
            super().cmdloop(intro)
        except (
            KeyboardInterrupt
        ):  # The stock one would prompt again, while the other ranks are being stopped.
            self.interrupted = True
            self.set_quit()

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        self.interrupted = False
        with alone():
            super().interaction(frame, traceback)


class _LiveDebugger(Debugger):
    """Tells the notebook whenever the rank runs again."""

    link: Link
    interrupts: Interrupts
    afterwards: Callable[[], object] | None = None  # what the rank owes the others once it runs again

    def set_continue(self) -> None:
        self._continued = True
        super().set_continue()

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        self._continued = False
        super().interaction(frame, traceback)
        afterwards, self.afterwards = self.afterwards, None
        if self.quitting:
            self.link.send(LeftDebugger("continue" if self.interrupted else "quit"))
            raise self.interrupts.stop()
        self.link.send(LeftDebugger("continue" if self._continued else "step"))
        if afterwards:
            afterwards()


class Breakpoints:
    """What `breakpoint()` and `dist.breakpoint()` do on a rank."""

    def __init__(self, link: Link, interrupts: Interrupts) -> None:
        self._link, self._interrupts = link, interrupts
        self._debugger: _LiveDebugger | None = None
        self._calls: Counter[Any] = Counter()

    def set_trace(self, *, header: str | None = None, **_: Any) -> None:
        if header:
            print(header)
        self._stop_at(sys._getframe(1), None)

    def on_one_rank(self, rank: int = 0, skip: int = 0, timeout_s: float | None = None) -> None:
        """Stops this rank, after the first `skip` calls from this line. The others wait, however long."""
        if rank not in range(size := dist.get_world_size()):
            raise ParakitError(f"Cannot stop rank {rank!r}: choose from 0 to {size - 1}.")
        caller = sys._getframe(1)
        self._calls[place := (caller.f_code, caller.f_lineno)] += 1
        if self._calls[place] <= skip:
            return
        if rank == dist.get_rank():
            self._stop_at(caller, dist.barrier)
        else:
            dist.barrier()

    def end_cell(self) -> None:
        """Neither stepping nor the debugger's own breakpoints reach into the next cell."""
        self._calls.clear()
        if debugger := self._debugger:
            debugger.clear_all_breaks()
            debugger.set_quit()
            for frame in stack(sys._getframe()):
                frame.f_trace = None
            self._debugger = None

    def _stop_at(self, frame: FrameType, afterwards: Callable[[], object] | None) -> None:
        if self._link.is_forked:
            raise ParakitError(
                "A process forked from a rank has no debugger. For a DataLoader, pass num_workers=0."
            )
        if is_alone():  # It was called from the debugger's prompt, or for help.
            return
        sys.settrace(None)
        debugger = self._debugger = self._debugger or _LiveDebugger()
        debugger.link, debugger.interrupts, debugger.afterwards = self._link, self._interrupts, afterwards
        debugger.set_trace(frame)
