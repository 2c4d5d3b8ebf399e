"""The messages of collectives, and of the store of the ranks' process groups."""

from __future__ import annotations

from typing import Any, NamedTuple

# Calls pair in order within a lane: a group's collectives, or one rank's sends to another with one tag.
Lane = tuple[str, tuple[int, ...] | None, int | None]
ABANDONED = "The cell that set this thread to work has failed, so its collectives are cancelled."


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
    saves: bool = False  # It is part of a save.

    @property
    def is_point_to_point(self) -> bool:
        return self.signature.operation in ("send", "recv")

    @property
    def partners(self) -> tuple[int, ...] | None:
        """The ranks that take part, a sender first. None for a receive from any rank."""
        operation, peer = self.signature.operation, self.signature.peer
        if not self.is_point_to_point:
            return self.members
        return None if peer is None else (self.rank, peer) if operation == "send" else (peer, self.rank)

    @property
    def lane(self) -> Lane:
        return self.group, self.partners, self.signature.tag if self.is_point_to_point else None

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


class Route(NamedTuple):
    """One connection among some ranks of a group. `generation` counts those that were dropped before it."""

    backend: str
    group: str
    partners: tuple[int, ...]
    for_messages: bool
    generation: int = 0


# From a rank.


class Address(NamedTuple):
    """Where this rank hears the votes of the others."""

    host: str
    port: int


class Standing(NamedTuple):
    """What has changed since a rank last said how its calls stand."""

    epoch: int
    passed: dict[Lane, int]  # how many calls of a lane have been released in this epoch
    calls: list[Call]  # that wait for partners
    blocked: int | None  # the call without which the cell cannot go on
    made: int  # how many calls its cells have made in all
    recalled: bool = False  # This answers a Recall.


class Broken(NamedTuple):
    """The backend failed on one member, after `launched` calls, and may have left the others stuck in it."""

    route: Route
    launched: int
    reason: str


class Spoiled(NamedTuple):
    """Results on this rank's GPU cannot be trusted."""

    reason: str


class Unrepaired(NamedTuple):
    """Why a rank's models cannot train on, and whether their values are those of the last step."""

    reason: str
    is_sound: bool


class Unheard(NamedTuple):
    """The ranks on other hosts that this one used to hear, and hears no more."""

    ranks: frozenset[int]


class StoreRequest(NamedTuple):
    serial: int
    method: str
    arguments: tuple[Any, ...]


# To a rank.


class Addresses(NamedTuple):
    """Every rank's address, and a secret that begins each vote."""

    addresses: list[Address]
    secret: int


class Resume(NamedTuple):
    """The ranks may meet among themselves. The calls that still wait are numbered afresh."""

    epoch: int
    failed_cells: frozenset[int]


class Poll(NamedTuple):
    """Others wait for this rank, which may have passed their call already: its vote may be lost."""


class Recall(NamedTuple):
    """From now on only the referee releases a call."""


class Go(NamedTuple):
    call_id: int
    partners: tuple[int, ...]


class Cancel(NamedTuple):
    """The call will never run. With no reason, that is because its cell has failed."""

    call_id: int
    reason: str | None


class Renew(NamedTuple):
    """The partners must drop their connection."""

    broken: Broken
    failed_on: int


class Lost(NamedTuple):
    """Drops the connections to a rank, or with None to every rank."""

    rank: int | None
    reason: str


class StoreReply(NamedTuple):
    serial: int
    value: Any
