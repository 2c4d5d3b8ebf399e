"""The values that pass between the notebook and its ranks. None of them needs torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from parakit.cluster.protocol.record import CollectiveEvent

Phase = Literal["forward", "backward"] | None
# The requests that count as a cell.
RUNS_CODE = ("execute", "call")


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


class Signature(NamedTuple):
    """What the members of a collective must agree on.

    `detail` is equal on all of them, and rank i's `sends[j]` equals rank j's `receives[i]`.
    """

    operation: str
    detail: str = ""
    nbytes: int = 0
    sends: tuple[Any, ...] = ()
    receives: tuple[Any, ...] = ()
    peer: int | None = None
    tag: int = 0


class Call(NamedTuple):
    """One rank's request to take part in a collective, a send or a receive."""

    rank: int
    id: int
    signature: Signature
    group: str
    members: tuple[int, ...]
    axis: str
    line: str
    source: str
    background: bool
    cell: int = 0  # the cell that set the calling thread to work

    @property
    def is_point_to_point(self) -> bool:
        return self.signature.operation in ("send", "recv")

    def describe(self) -> str:
        """The call as its author would recognise it."""
        signature = self.signature
        parts = [signature.detail] if signature.detail else []
        if signature.sends:
            parts.append(f"sending {_sizes(signature.sends)}, expecting {_sizes(signature.receives)}")
        if self.is_point_to_point:
            peer = "any rank" if signature.peer is None else f"rank {signature.peer}"
            parts.append(f"{'to' if signature.operation == 'send' else 'from'} {peer}")
            parts += [f"tag {signature.tag}"] if signature.tag else []
        source = f": {self.source}" if self.source else ""
        return f"{signature.operation}({', '.join(parts)}) on {self.axis} at {self.line}{source}"


def _sizes(sizes: tuple[Any, ...]) -> str:
    return f"{sizes[0]} each" if len(set(sizes)) == 1 else f"[{', '.join(map(str, sizes))}]"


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


class Changes(NamedTuple):
    """What has become of one rank's parameters and random state since the last optimizer step.

    `copies` has the values that whole tensors have now, by their kind and their values then. `shards` counts
    the sharded ones of each kind, and their changes. `draws` is the random state, then and now.
    """

    copies: dict[Any, Counter[Any]]
    shards: dict[Any, Counter[str]]
    draws: tuple[Any, Any] = (None, None)


class Repair(NamedTuple):
    """What every rank must do before the next step."""

    reset: bool  # its models
    clear_gradients: bool
    reshard: bool  # its FSDP2 units, which a reset does too
    rewind: bool = False  # its random state


class Outcome(NamedTuple):
    """How one rank's part of a job ended."""

    value: Any = None
    failure: Failure | None = None
    stopped: bool = False  # by the cluster, so that any failure follows from another's
    phase: Phase = None
    progress: dict[str, int] = {}  # noqa: RUF012  # how far training got: see rank/training.py
    events: tuple[CollectiveEvent, ...] = ()
    dropped_events: int = 0
