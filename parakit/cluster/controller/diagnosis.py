"""What the referee sees, in words."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from parakit.cluster.controller.referee import Referee
from parakit.cluster.display.listing import listing
from parakit.cluster.protocol.collectives import Call
from parakit.geometry.text import format_ranks


class Diagnosis(NamedTuple):
    """Why the ranks cannot go on, and the calls that show it."""

    text: str
    calls: list[Call]


def diagnose(referee: Referee, taking_part: Iterable[int], *, background: bool = False) -> Diagnosis | None:
    """A mismatch or a deadlock, if there is one. Neither rests on a clock, so slowness is never one."""
    if calls := referee.mismatch(background=background):
        texts = {call.rank: call.describe() for call in calls}
        advice = "Every rank of a group must make the same call, with the same shape and dtype."
        return Diagnosis(f"The ranks' calls do not match.\n\n{listing(texts)}\n\n{advice}", calls)
    calls = referee.hopeless(background=background)
    if not calls:
        return None
    # The call that a rank is stuck in says more than one that it started earlier.
    shown = {call.rank: call for call in sorted(calls, key=lambda c: referee.blocked.get(c.rank) is c)}
    awaited = set().union(*map(referee.missing, shown.values()))
    absent, cell = awaited - referee.running - shown.keys(), set(taking_part)
    texts = {rank: "finished the cell" if rank in cell else "does not run this cell" for rank in absent}
    texts |= {rank: _waiting(referee, call) for rank, call in shown.items()}
    if absent:
        headline = f"Deadlock: {format_ranks(absent)} will never make the call that others wait for."
    else:
        headline = f"Deadlock: {format_ranks(shown)} wait for each other."
    if len({call.group for call in shown.values()}) > 1:
        headline += " The calls are on different groups."
    return Diagnosis(f"{headline}\n\n{listing(texts)}", calls)


def _waiting(referee: Referee, call: Call) -> str:
    return f"waiting for {format_ranks(referee.missing(call))} in {call.describe()}"


@dataclass(frozen=True, repr=False)
class ClusterStatus:
    """What each rank is doing (`states`), whom it waits for (`waits_for`), and any `refusal` of collectives.

    >>> with pk.Cluster(2) as cluster:
    ...     status = cluster.status()
    >>> status.states, status.waits_for, status.refusal
    ({0: 'idle', 1: 'idle'}, {}, None)
    """

    states: dict[int, str]
    waits_for: dict[int, tuple[int, ...]]
    refusal: str | None = None

    def __repr__(self) -> str:
        return "\n".join(filter(None, [listing(self.states, indent=""), self.refusal]))


def status_of(referee: Referee, known: Mapping[int, str], refusal: str | None) -> ClusterStatus:
    """The status, given what is known of each rank apart from its collectives."""
    waiting = {call.rank: call for call in referee.pending(background=True) if known[call.rank] == "idle"}
    waiting |= referee.blocked
    states = dict(known) | {rank: _waiting(referee, call) for rank, call in waiting.items()}
    waits_for = {rank: tuple(sorted(referee.missing(call))) for rank, call in waiting.items()}
    for rank in referee.gated:
        states[rank] = f"waiting for {format_ranks(referee.busy)} to reach the optimizer step"
        waits_for[rank] = tuple(sorted(referee.busy))
    return ClusterStatus(states, waits_for, refusal)
