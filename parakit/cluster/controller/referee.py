"""Decides which collectives may run, and finds those that never can.

The backend only ever sees collectives that all their members have entered with the same arguments, so each
takes effect on all of them or on none. Ranks that agree find that out among themselves. The referee hears of
the calls that wait or differ, and of all calls once the ranks are recalled.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

from parakit.cluster.protocol.collectives import Call

Queues = dict[int, deque[Call]]


class Referee:
    """The calls that still lack a partner, and what each rank is doing."""

    def __init__(self) -> None:
        self.running: set[int] = set()  # ranks that have not finished the current cell
        self.blocked: dict[int, Call] = {}  # those of them that cannot go on before this call does
        self.gated: set[int] = set()  # those of them that hold an optimizer step for the others
        self.threaded: set[int] = set()  # ranks with threads of the user's
        self.knows_all = True  # No rank releases a call by itself, so a call can be cancelled.
        self.made: Counter[int] = Counter()  # the calls of each rank's cells so far
        self._lanes: dict[Any, Queues] = {}
        self._pending: dict[tuple[int, int], Call] = {}
        self._used_by_thread: dict[tuple[int, str], bool] = {}

    def add(self, call: Call) -> None:
        """Takes a call, which stays until `remove`."""
        lane = self._lanes.setdefault(_lane_key(call), defaultdict(deque))
        lane[call.rank].append(call)
        self._pending[call.rank, call.id] = call
        self._used_by_thread[call.rank, call.group] = call.background

    def ready(self) -> Iterator[list[Call]]:
        """The meetings that can run now. One that is removed meanwhile does not come again."""
        for call in list(self._first_calls()):
            if (call.rank, call.id) in self._pending and (calls := self._ready(call)):
                yield calls

    def released(self) -> Counter[int]:
        """How many calls of its cells each rank has behind it."""
        return self.made - Counter(call.rank for call in self.pending(background=False))

    def _ready(self, call: Call) -> list[Call]:
        lane = self._lanes[_lane_key(call)]
        if call.is_point_to_point:
            calls = self.meeting(call)
            in_turn = len(calls) == 2 and self.meeting(calls[0]) == self.meeting(calls[1])
            return calls if in_turn and agree(calls) else []
        if len(lane) < len(call.members) or lane[call.rank][0] is not call:
            return []
        calls = [lane[member][0] for member in call.members]
        return calls if agree(calls) else []

    def block(self, rank: int, call_id: int | None) -> None:
        """Notes the call that a rank waits for, or with None that it waits for none."""
        self.blocked.pop(rank, None)
        if call_id is not None and rank in self.running and (call := self._pending.get((rank, call_id))):
            self.blocked[rank] = call

    def remove(self, call: Call) -> None:
        del self._pending[call.rank, call.id]
        if self.blocked.get(call.rank) is call:
            del self.blocked[call.rank]
        key = _lane_key(call)
        lane = self._lanes[key]
        lane[call.rank].remove(call)
        if not lane[call.rank]:
            del lane[call.rank]
        if not lane:
            del self._lanes[key]

    def pending(self, *, background: bool | None = None) -> list[Call]:
        return [call for call in self._pending.values() if background in (None, call.background)]

    @property
    def busy(self) -> set[int]:
        """The ranks that are getting on with the cell."""
        return self.running - self.blocked.keys() - self.gated

    def meeting(self, call: Call) -> list[Call]:
        """The call and those that stand opposite it, whether or not they agree; a send before its receive."""
        lane = self._lanes[_lane_key(call)]
        if not call.is_point_to_point:
            place = lane[call.rank].index(call)
            return [lane[rank][place] for rank in call.members if len(lane.get(rank, ())) > place]
        peer = call.signature.peer
        for rank in list(lane) if peer is None else [peer]:
            for other in lane.get(rank, ()):
                opposite = other.signature.operation != call.signature.operation
                if opposite and other.signature.peer in (call.rank, None):
                    return [call, other] if call.signature.operation == "send" else [other, call]
        return [call]

    def missing(self, call: Call) -> set[int]:
        """The ranks that this call waits for. A receive from any rank needs just one of them."""
        present = {other.rank for other in self.meeting(call)}
        if not call.is_point_to_point:
            return set(call.members) - present
        if len(present) == 2:
            return set()
        return set(call.members) - present if call.signature.peer is None else {call.signature.peer}

    def awaited(self) -> set[int]:
        return set().union(*map(self.missing, self._first_calls()))

    def mismatch(self, *, background: bool) -> list[Call]:
        """Calls that stand opposite each other and disagree. A cell's own calls make it the cell's fault."""
        for call in self._first_calls():
            calls = self.meeting(call)
            if all(other.background for other in calls) == background and not agree(calls):
                return calls
        return []

    def hopeless(self, *, background: bool) -> list[Call]:
        """The calls that wait for a rank which will never come, however long they wait."""
        live = self.running - self.blocked.keys()
        while freed := {
            rank for rank, call in self.blocked.items() if rank not in live and self._can_complete(call, live)
        }:
            live |= freed
        candidates = {(call.rank, call.id): call for call in (*self._first_calls(), *self.blocked.values())}
        return [
            call
            for call in candidates.values()
            if call.background == background and not self._can_complete(call, live)
        ]

    def _can_complete(self, call: Call, live: set[int]) -> bool:
        def may_come(rank: int) -> bool:
            if rank in live or (call.background and rank in self.running):
                return True
            by_thread = call.background or self._used_by_thread.get((rank, call.group), False)
            return by_thread and (rank in self.threaded or rank in self.running)

        missing = self.missing(call)
        needs_one = call.is_point_to_point and bool(missing)
        return (any if needs_one else all)(map(may_come, missing))

    def _first_calls(self) -> Iterator[Call]:
        """Collectives pair in order, so only a rank's first in a group can be at fault."""
        for lane in self._lanes.values():
            for calls in lane.values():
                yield from calls if calls[0].is_point_to_point else [calls[0]]


def agree(calls: list[Call]) -> bool:
    """Whether these calls are parts of one and the same operation."""
    first = calls[0].signature
    if any(call.signature.detail != first.detail for call in calls):
        return False
    if calls[0].is_point_to_point:
        return True
    if any(call.signature.operation != first.operation for call in calls):
        return False
    if any(bool(call.signature.sends) != bool(first.sends) for call in calls):
        return False
    if not first.sends:
        return True
    placed = [(call.members.index(call.rank), call.signature) for call in calls]
    return all(one.sends[j] == other.receives[i] for i, one in placed for j, other in placed)


def _lane_key(call: Call) -> Any:
    return call.group, call.members, call.signature.tag if call.is_point_to_point else None
