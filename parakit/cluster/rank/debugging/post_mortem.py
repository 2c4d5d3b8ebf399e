"""The frames of a rank's last failure, kept to be looked into."""

from __future__ import annotations

import gc
import inspect
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from parakit.cluster.protocol.debugging import LeftDebugger
from parakit.cluster.rank import frames
from parakit.cluster.rank.debugging.debugger import Debugger
from parakit.cluster.rank.interrupts import Stopped
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.solitude import is_alone
from parakit.errors import ParakitError
from parakit.tensors.compat.steps import end_broken_checkpoints

# Calls its argument whenever training begins, until the result is closed.
TrainingWatch = Callable[[Callable[[], None]], ExitStack]


class PostMortem:
    """The frames hold the failed step's activations, so they go before the next step needs that memory."""

    def __init__(self, link: Link, watch_for_training: TrainingWatch) -> None:
        self._link = link
        self._error: BaseException | None = None
        self._watch_for_training, self._watch = watch_for_training, ExitStack()

    @property
    def holds_frames(self) -> bool:
        return self._error is not None

    def keep(self, error: BaseException) -> bool:
        """Keeps this error in place of the last, if it has a frame worth a look."""
        if not _shown_frames(error):
            return False
        for each in frames.causes(error):
            end_broken_checkpoints(frame for frame, _ in traceback.walk_tb(each.__traceback__))
        self._watch.close()
        self._error, self._watch = error, self._watch_for_training(self._on_training)
        return True

    def release(self) -> None:
        self._watch.close()
        if self._error:
            self._error = None
            gc.collect()

    def debug(self) -> None:
        error, debugger = self._kept(), Debugger()
        print("It was stopped here." if isinstance(error, Stopped) else frames.summary(error))
        debugger.reset()
        debugger.interaction(None, error)
        self._link.send(LeftDebugger("continue"))

    def namespace(self, up: int) -> dict[str, Any]:
        """All that the failing frame, or the caller this many above it, can see."""
        frame = self._frame(up)
        return frame.f_globals | dict(frame.f_locals)

    def variables(self, up: int) -> dict[str, Any]:
        """A frame's locals. For a cell those are the rank's variables, less its imports and definitions."""
        frame = self._frame(up)
        if frame.f_locals is not frame.f_globals:
            return dict(frame.f_locals)
        return {
            name: value
            for name, value in frame.f_globals.items()
            if not (name.startswith("_") or name in ("In", "Out", "exit", "quit"))
            and not (inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value))
        }

    def _frame(self, up: int) -> FrameType:
        shown = _shown_frames(self._kept())
        if up >= len(shown):
            raise ParakitError(
                f"The traceback has no frame {up}: choose from 0, the failing one, to {len(shown) - 1}."
            )
        return shown[-1 - up]

    def _kept(self) -> BaseException:
        if self._error is None:
            raise ParakitError(
                "This rank holds no frames of a failure. They are released when it trains again."
            )
        return self._error

    def _on_training(self) -> None:
        if not is_alone():
            self.release()


def _shown_frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frames.is_shown(frame)]
