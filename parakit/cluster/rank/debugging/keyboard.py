"""A rank's `input()`: the user answers in the notebook."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any, Literal

from parakit.cluster.protocol.debugging import Prompt, Typed
from parakit.cluster.rank.interrupts import Interrupts
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.solitude import is_alone


class Keyboard:
    def __init__(self, link: Link, interrupts: Interrupts, flush_output: Callable[[], None]) -> None:
        self._link, self._interrupts, self._flush_output = link, interrupts, flush_output
        self._answers, self._serials, self._asking = link.inbox(Typed), itertools.count(), threading.Lock()

    def input(self, prompt: object = "", /) -> str:
        return self._ask(str(prompt), "debugger" if is_alone() else "input")

    def getpass(self, prompt: str = "Password: ", stream: Any = None) -> str:
        return self._ask(prompt, "password")

    def _ask(self, text: str, kind: Literal["input", "password", "debugger"]) -> str:
        if self._link.is_forked:
            raise EOFError("A process forked from a rank, such as a DataLoader worker, has no keyboard.")
        with self._asking:
            self._flush_output()
            serial = next(self._serials)
            self._link.send(Prompt(serial, text, kind))
            while (typed := self._answers.get()).serial != serial:
                pass  # It answers a prompt that was interrupted.
        if typed.stop:
            raise self._interrupts.stop()
        if typed.line is None:
            raise EOFError("Nobody can answer: the notebook has no keyboard, or the cell has ended.")
        return typed.line
