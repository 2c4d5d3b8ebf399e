"""How ranks agree. Each step runs on every rank, and an error on one is raised on all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from xxhash import xxh3_64_intdigest

from parakit.checkpoint.agreement.members import Group, members_of
from parakit.checkpoint.io.workers import cores_id, host_id, thread_count
from parakit.checkpoint.stores.storage import DamageError, DeletedError, ReplacedError
from parakit.checkpoint.tree.nodes import encodable
from parakit.errors import CheckpointError, ParakitError
from parakit.geometry.text import format_ranks
from parakit.tensors.groups import current_rank, host_group

Value = TypeVar("Value")
Variants = list[tuple[Any, list[int]]]
"""Each distinct report, with the ranks that gave it."""

_MOST_FAILURES_SHOWN = 8
# Where ranks fail in different ways, all raise the last of these that any has met.
_KINDS = (CheckpointError, DamageError, ReplacedError, DeletedError)


class LostContactError(CheckpointError):
    """The ranks can no longer agree on anything."""


class Outcome(msgspec.Struct, array_like=True):
    """What a step reported, or the text of its error and its place in `_KINDS`."""

    value: Any = None
    error: str | None = None
    kind: int = 0


def _attempt(work: Callable[[], Any], report: Callable[[Any], Any]) -> tuple[Any, bytes, Exception | None]:
    try:
        value = work()
        return value, msgspec.msgpack.encode(Outcome(report(value))), None
    except Exception as error:
        text = str(error) if isinstance(error, ParakitError) else f"{type(error).__name__}: {error}"
        kind = max((at for at, known in enumerate(_KINDS) if isinstance(error, known)), default=0)
        return None, msgspec.msgpack.encode(Outcome(None, encodable(text), kind)), error


def _outcome(data: bytes) -> Outcome:
    return msgspec.msgpack.decode(data, type=Outcome)


def _itself(value: Any) -> Any:
    return value


class Peers(ABC):
    """The ranks of one save or load. What passes between them is msgpack: numbers, text, bytes and lists.

    `rank` and `world_size` count within the group. `members` has each one's rank in the whole job.
    """

    def __init__(self, members: Sequence[int]) -> None:
        self.members = members
        self.rank, self.world_size = members.index(current_rank()), len(members)

    @abstractmethod
    def gather(self, data: bytes) -> list[bytes]:
        """On rank 0, the data of every rank."""

    @abstractmethod
    def broadcast(self, data: bytes) -> bytes:
        """The data of rank 0."""

    def named(self, ranks: Sequence[int]) -> str:
        """Ranks of the group, as the user knows them."""
        return format_ranks([self.members[rank] for rank in ranks])

    def decide(
        self, work: Callable[[], Any], judge: Callable[[list[Any]], Any], *, consequence: str = ""
    ) -> Any:
        """Runs `work` everywhere, then `judge` on rank 0 with the results, and returns its answer everywhere.

        If `work` fails anywhere, `consequence` ends the error.
        """
        return self.submit(work, _itself, judge, consequence=consequence)[1]

    def submit(
        self,
        work: Callable[[], Value],
        report: Callable[[Value], Any],
        judge: Callable[[list[Any]], Any],
        *,
        on_failure: Callable[[], None] = lambda: None,
        consequence: str = "",
    ) -> tuple[Value, Any]:
        """Like `decide`, but a rank keeps its result, and only its `report` travels.

        If `work` fails anywhere, rank 0 runs `on_failure` in place of `judge`.
        """
        value, message, cause = _attempt(work, report)
        messages = self.gather(message) if self.world_size > 1 else [message]
        verdict = b""
        if self.rank == 0:

            def conclude() -> Any:
                outcomes = [(_outcome(data), [rank]) for rank, data in enumerate(messages)]
                if failure := self._failure(outcomes, consequence):
                    on_failure()
                    raise failure from cause
                return judge([outcome.value for outcome, _ in outcomes])

            _, verdict, judge_error = _attempt(conclude, _itself)
            cause = cause or judge_error
        outcome = _outcome(self.broadcast(verdict) if self.world_size > 1 else verdict)
        if outcome.error is not None:
            raise _KINDS[outcome.kind](outcome.error) from _origin(cause)
        return value, outcome.value

    def _failure(self, outcomes: list[tuple[Outcome, list[int]]], consequence: str) -> CheckpointError | None:
        ranks_by_error: dict[str, list[int]] = defaultdict(list)
        for outcome, ranks in outcomes:
            if outcome.error is not None:
                ranks_by_error[outcome.error] += ranks
        if not ranks_by_error:
            return None
        lines = [
            text if len(ranks) == self.world_size else f"On {self.named(ranks)}: {text}"
            for text, ranks in list(ranks_by_error.items())[:_MOST_FAILURES_SHOWN]
        ]
        if len(ranks_by_error) > len(lines):
            lines.append(f"{len(ranks_by_error) - len(lines):,} more errors came from other ranks.")
        kind = _KINDS[max(outcome.kind for outcome, _ in outcomes)]
        return kind("\n".join([*lines, consequence]).strip())


def _origin(error: Exception | None) -> BaseException | None:
    """The error worth a traceback of its own: ours are repeated in full by the one that is raised."""
    return error.__cause__ if isinstance(error, ParakitError) else error


class GroupPeers(Peers):
    """The ranks of a process group, or this process alone. Everything travels in host memory, over gloo.

    Once they have met, `threads` is this rank's share of its cores, and `spans_hosts` is known.
    """

    def __init__(self, group: Group = None) -> None:
        super().__init__(members_of(group))
        self.threads, self.spans_hosts = thread_count(), False
        if self.world_size > 1:
            assert not isinstance(group, str)
            self._group, self._seat = host_group(group), host_id() << 32 | cores_id()

    def share(self, work: Callable[[], Any], *, consequence: str = "") -> Variants:
        """Each distinct result of `work`, with the ranks that have it. Agreement costs one collective."""
        return self.compare(work, _itself, consequence=consequence)[1]

    def compare(
        self, work: Callable[[], Value], report: Callable[[Value], Any], *, consequence: str = ""
    ) -> tuple[Value, Variants]:
        """Like `share`, but a rank keeps its result, and only its `report` travels."""
        value, message, cause = _attempt(work, report)
        teams = defaultdict(list)
        for rank, digest in enumerate(self._tally(xxh3_64_intdigest(message) >> 1)):
            teams[digest].append(rank)
        messages = [message]
        if len(teams) > 1:
            speakers = {ranks[0] for ranks in teams.values()}
            heard = [data for data in self.gather(message if self.rank in speakers else b"") if data]
            messages = msgspec.msgpack.decode(self.broadcast(msgspec.msgpack.encode(heard)))
        outcomes = list(zip(map(_outcome, messages), teams.values(), strict=True))
        if failure := self._failure(outcomes, consequence):
            raise failure from _origin(cause)
        return value, [(outcome.value, ranks) for outcome, ranks in outcomes]

    def gather(self, data: bytes) -> list[bytes]:
        sizes = self._tally(len(data))
        nothing = [0] * self.world_size
        parts = self.exchange(bytearray(data), [len(data), *nothing[1:]], nothing if self.rank else sizes)
        return [bytes(part) for part in parts]

    def broadcast(self, data: bytes) -> bytes:
        if self.world_size == 1:
            return data
        size = self._tally(len(data))[0]
        buffer = bytearray(size if self.rank else data)
        with losing_contact():
            dist.broadcast(_tensor(buffer), self.members[0], group=self._group)
        return bytes(buffer)

    def exchange(
        self, data: bytearray | memoryview, sent: list[int], expected: list[int]
    ) -> list[memoryview]:
        """Sends rank r the next `sent[r]` bytes of `data`, and returns the `expected[r]` that it sends."""
        if self.world_size == 1:
            return [memoryview(data)]
        received = torch.empty(sum(expected), dtype=torch.uint8, device="cpu")
        with losing_contact():
            dist.all_to_all_single(received, _tensor(data), expected, sent, group=self._group)
        return [part.numpy().data for part in received.split(expected)]

    def _tally(self, number: int) -> list[int]:
        """One number from each rank, on every rank. Where each runs comes along at no cost."""
        if self.world_size == 1:
            return [number]
        table = np.zeros((2, self.world_size), np.int64)
        table[:, self.rank] = number, self._seat
        with losing_contact():
            dist.all_reduce(torch.from_numpy(table), group=self._group)
        numbers, seats = table.tolist()
        self.threads = thread_count(seats.count(self._seat))
        self.spans_hosts = len({seat >> 32 for seat in seats}) > 1
        return numbers


def _tensor(data: bytearray | memoryview) -> torch.Tensor:
    if not len(data):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(data, dtype=torch.uint8)


@contextmanager
def losing_contact() -> Iterator[None]:
    """Turns the errors of a process group or a store into CheckpointErrors."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, ParakitError):
            raise
        raise LostContactError(
            "Lost contact with another rank: it has died, or never made this call, as every rank must. "
            f"Whichever checkpoint is on disk is whole. ({error})"
        ) from error
