"""The messages of collectives, and of the store of the ranks' process groups."""

from __future__ import annotations

from typing import Any, NamedTuple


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


# From a rank.


class Join(NamedTuple):
    """Announces a call. If it is `blocking`, the cell cannot go on before it has run."""

    call: Call
    blocking: bool


class Block(NamedTuple):
    """The cell now waits for an earlier call, or with None has stopped waiting."""

    call_id: int | None


class Broken(NamedTuple):
    """The backend itself failed on one member, and may have left the others stuck in it."""

    members: tuple[int, ...]
    generation: int
    reason: str


class StoreRequest(NamedTuple):
    serial: int
    method: str
    arguments: tuple[Any, ...]


# To a rank.


class Go(NamedTuple):
    call_id: int
    partners: tuple[int, ...]


class Cancel(NamedTuple):
    """The call will never run. With no reason, that is because its cell has failed."""

    call_id: int
    reason: str | None


class Renew(NamedTuple):
    """These ranks must drop their connection, which has broken."""

    members: tuple[int, ...]
    failed_on: int
    reason: str


class Lost(NamedTuple):
    rank: int
    reason: str


class StoreReply(NamedTuple):
    serial: int
    value: Any
