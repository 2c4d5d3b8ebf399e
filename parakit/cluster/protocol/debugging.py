"""The messages by which the user looks into a rank: prompts, probes, logged values and pauses."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple


class Prompt(NamedTuple):
    """A rank waits for a line from the user."""

    serial: int
    text: str
    kind: Literal["input", "password", "debugger"]


class Typed(NamedTuple):
    """The answer to a prompt. With no line there is no keyboard, and `stop` ends the rank's cell."""

    serial: int
    line: str | None
    stop: bool = False


class LeftDebugger(NamedTuple):
    """A rank runs again. After a "step" it should soon be back."""

    how: Literal["step", "continue", "quit"]


class Complete(NamedTuple):
    """Asks for the `Completions` at a place in a cell."""

    code: str
    cursor: int


class Completions(NamedTuple):
    """Texts to put between `start` and the cursor, each with the kind of thing that it names."""

    start: int
    matches: dict[str, str]


class Explain(NamedTuple):
    """Asks for IPython's help on the name at a place in a cell, by MIME type."""

    code: str
    cursor: int
    detail: int


class ReadStack(NamedTuple):
    """Asks where the rank's threads are, as text."""


class ReadMemory(NamedTuple):
    """Asks for byte counts by name."""


Question = Complete | Explain | ReadStack | ReadMemory


class Probe(NamedTuple):
    """A question that a rank answers on a thread of its own, whatever its cell is doing."""

    serial: int
    question: Question


class ProbeAnswer(NamedTuple):
    """The value is None if the rank could not tell."""

    serial: int
    value: Any


class LogRow(NamedTuple):
    step: int
    time: float
    values: dict[str, Any]


class Logged(NamedTuple):
    rows: list[LogRow]


class PauseWanted(NamedTuple):
    """While it is wanted, a rank reports the end of each step and waits for a `PauseVerdict`."""

    wanted: bool


class StepsSoFar(NamedTuple):
    """The reply to `PauseWanted`: the rank will report the end of every later step than this."""

    step: int


class AtStepEnd(NamedTuple):
    step: int


class PauseVerdict(NamedTuple):
    pause: bool
