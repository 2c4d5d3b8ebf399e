"""What a rank and the notebook tell each other while a request runs. None of it needs torch."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal, NamedTuple

from parakit.cluster.protocol.record import CollectiveEvent

Phase = Literal["forward", "backward"] | None


class Output(NamedTuple):
    """Whole lines on stdout or stderr, or a rich display with its plain text."""

    kind: Literal["stdout", "stderr", "display", "clear"]
    text: str = ""
    data: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    display_id: str | None = None


class Failure(NamedTuple):
    """An exception on a rank: its last line, the frames worth reading, and the whole traceback."""

    summary: str
    frames: str
    traceback: str
    line: str
    missing_name: str | None = None  # that of a NameError


class Changes(NamedTuple):
    """What has become of one rank's parameters and random state since the last optimizer step.

    `copies` has the values that whole tensors have now, by their kind and their values then. `shards` counts
    the sharded ones of each kind, and their changes. `draws` is the random state, then and now.
    """

    copies: dict[Any, Counter[Any]]
    shards: dict[Any, Counter[str]]
    draws: tuple[Any, Any] = (None, None)
    gpu_draws: tuple[Any, Any] = (None, None)


class Outcome(NamedTuple):
    """How one rank's part of a job ended. It is the rank's last message of that job."""

    value: Any = None
    failure: Failure | None = None
    stopped: bool = False  # by the cluster, so that any failure follows from another's
    phase: Phase = None
    progress: dict[str, int] = {}  # noqa: RUF012  # how far training got: see rank/recovery/training.py
    events: tuple[CollectiveEvent, ...] = ()
    dropped_events: int = 0
    has_frames: bool = False  # those of its failure, for the debugger
    holds_frames: bool = False  # those, or an earlier failure's
    paused_at: int | None = None  # the step after which its cell waits to be resumed


class Shown(NamedTuple):
    """A rank's new outputs, and its lines that still change, such as progress bars."""

    outputs: list[Output]
    live: list[str]


class Activity(NamedTuple):
    """The user's line that a rank has reached, and whether it has threads of the user's."""

    line: str | None
    threaded: bool


class Gate(NamedTuple):
    """A rank asks whether it may take an optimizer step."""


class GateAnswer(NamedTuple):
    may_step: bool


class Interrupt(NamedTuple):
    """Stops a rank's job. `by_user` counts the user's interrupts, and is 0 after another rank's fault."""

    by_user: int


class Exit(NamedTuple):
    """A keeper's report of how its rank ended."""

    cause: str
    last_words: str = ""
