"""What the notebook can ask of its ranks. They carry out one request at a time."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from parakit.cluster.protocol.shipping import Parcel


@dataclass(frozen=True)
class Settings:
    """How the ranks set themselves up."""

    world_size: int
    device: str = "auto"
    share_gpu: bool = False
    guard: bool = True
    threads: int | None = None
    # For local ranks only. Attached ranks keep what torchrun gave them.
    environment: dict[str, str] | None = None
    folder: str | None = None
    path: list[str] = field(default_factory=list)


class Start(NamedTuple):
    settings: Settings


class Execute(NamedTuple):
    """Runs a cell, which tracebacks call by this name."""

    source: str
    name: str
    pausable: bool = False


class CallFunction(NamedTuple):
    """Calls a function. The parcel holds it, its arguments and its keywords."""

    parcel: Parcel


class Push(NamedTuple):
    parcel: Parcel


class Pull(NamedTuple):
    expression: str
    whole: bool
    frame: int | None = None  # of the last failure, counted up from the failing one


class PullLocals(NamedTuple):
    frame: int


class Debug(NamedTuple):
    """Opens the debugger on the frames of the last failure."""


class ReleaseFrames(NamedTuple):
    pass


class Resume(NamedTuple):
    """Lets a paused cell go on, or ends it."""

    go_on: bool


class Specs(NamedTuple):
    expression: str


class ListChanges(NamedTuple):
    """Asks for a rank's `Changes`, after a fault."""


class Repair(NamedTuple):
    """What every rank must do before the next step."""

    reset: bool  # its models
    clear_gradients: bool
    reshard: bool  # its FSDP2 units, which a reset does too
    rewind: bool = False  # its random state


class MakeRepair(NamedTuple):
    repair: Repair
    took_part: tuple[int, ...]


class Leave(NamedTuple):
    """Lets a rank finish its threads and close its files."""


Request = (
    Start
    | Execute
    | CallFunction
    | Resume
    | Push
    | Pull
    | PullLocals
    | Specs
    | Debug
    | ReleaseFrames
    | ListChanges
    | MakeRepair
    | Leave
)
# The requests that count as a cell.
RUNS_CODE = (Execute, CallFunction, Resume)


class Run(NamedTuple):
    """Carries a request to a rank. `cell` numbers the requests of a session."""

    rank: int
    cell: int
    request: Request
