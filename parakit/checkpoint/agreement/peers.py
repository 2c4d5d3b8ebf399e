"""How ranks agree. Each step runs on every rank, and an error on one is raised on all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from xxhash import xxh3_64_intdigest

from parakit.checkpoint.stores.storage import DamageError
from parakit.checkpoint.tree.nodes import encodable
from parakit.errors import CheckpointError, ParakitError
from parakit.geometry.text import format_ranks
from parakit.tensors.groups import current_rank, current_world_size, default_device

_MOST_FAILURES_SHOWN = 8


class Outcome(msgspec.Struct, array_like=True):
    """What a step returned, or the text of its error."""

    value: Any = None
    error: str | None = None
    is_damage: bool = False


def _attempt(work: Callable[[], Any]) -> tuple[bytes, Exception | None]:
    try:
        return msgspec.msgpack.encode(Outcome(work())), None
    except Exception as error:
        text = str(error) if isinstance(error, ParakitError) else f"{type(error).__name__}: {error}"
        return msgspec.msgpack.encode(Outcome(None, encodable(text), isinstance(error, DamageError))), error


def _outcome(data: bytes) -> Outcome:
    return msgspec.msgpack.decode(data, type=Outcome)


class Peers(ABC):
    """All ranks. What passes between them is msgpack: numbers, text, bytes, lists and dicts."""

    def __init__(self) -> None:
        self.rank, self.world_size = current_rank(), current_world_size()

    @abstractmethod
    def gather(self, data: bytes) -> list[bytes]:
        """On rank 0, the data of every rank."""

    @abstractmethod
    def broadcast(self, data: bytes) -> bytes:
        """The data of rank 0."""

    def decide(
        self,
        work: Callable[[], Any],
        judge: Callable[[list[Any]], Any],
        *,
        on_failure: Callable[[], None] = lambda: None,
        consequence: str = "",
    ) -> Any:
        """Runs `work` everywhere, then `judge` on rank 0 with the results, and returns its answer everywhere.

        If `work` fails anywhere, rank 0 runs `on_failure` instead, and `consequence` ends the error.
        """
        report, cause = _attempt(work)
        reports = self.gather(report) if self.world_size > 1 else [report]
        verdict = b""
        if self.rank == 0:

            def conclude() -> Any:
                outcomes = [(_outcome(data), [rank]) for rank, data in enumerate(reports)]
                if failure := self._failure(outcomes, consequence):
                    on_failure()
                    raise failure from cause
                return judge([outcome.value for outcome, _ in outcomes])

            verdict, judge_error = _attempt(conclude)
            cause = cause or judge_error
        outcome = _outcome(self.broadcast(verdict) if self.world_size > 1 else verdict)
        if outcome.error is not None:
            raise (DamageError if outcome.is_damage else CheckpointError)(outcome.error) from _origin(cause)
        return outcome.value

    def _failure(self, outcomes: list[tuple[Outcome, list[int]]], consequence: str) -> CheckpointError | None:
        ranks_by_error: dict[str, list[int]] = defaultdict(list)
        for outcome, ranks in outcomes:
            if outcome.error is not None:
                ranks_by_error[outcome.error] += ranks
        if not ranks_by_error:
            return None
        lines = [
            text if len(ranks) == self.world_size else f"On {format_ranks(ranks)}: {text}"
            for text, ranks in list(ranks_by_error.items())[:_MOST_FAILURES_SHOWN]
        ]
        if len(ranks_by_error) > len(lines):
            lines.append(f"{len(ranks_by_error) - len(lines):,} more errors came from other ranks.")
        is_damage = any(outcome.is_damage for outcome, _ in outcomes)
        return (DamageError if is_damage else CheckpointError)("\n".join([*lines, consequence]).strip())


def _origin(error: Exception | None) -> BaseException | None:
    """The error worth a traceback of its own: ours are repeated in full by the one that is raised."""
    return error.__cause__ if isinstance(error, ParakitError) else error


class GroupPeers(Peers):
    """The ranks of the default process group, or this process alone."""

    def share(self, work: Callable[[], Any], *, consequence: str = "") -> list[tuple[Any, list[int]]]:
        """Each distinct result of `work`, with the ranks that have it. Agreement costs one collective."""
        report, cause = _attempt(work)
        teams = defaultdict(list)
        for rank, digest in enumerate(self._tally(xxh3_64_intdigest(report) >> 1)):
            teams[digest].append(rank)
        reports = [report]
        if len(teams) > 1:
            speakers = {ranks[0] for ranks in teams.values()}
            heard = [data for data in self.gather(report if self.rank in speakers else b"") if data]
            reports = msgspec.msgpack.decode(self.broadcast(msgspec.msgpack.encode(heard)))
        outcomes = list(zip(map(_outcome, reports), teams.values(), strict=True))
        if failure := self._failure(outcomes, consequence):
            raise failure from _origin(cause)
        return [(outcome.value, ranks) for outcome, ranks in outcomes]

    def gather(self, data: bytes) -> list[bytes]:
        sizes = self._tally(len(data))
        expected = sizes if self.rank == 0 else [0] * self.world_size
        received = torch.empty(sum(expected), dtype=torch.uint8, device=default_device())
        with losing_contact():
            dist.all_to_all_single(
                received, _tensor(data), expected, [len(data)] + [0] * (self.world_size - 1)
            )
        return [part.numpy().tobytes() for part in received.cpu().split(expected)]

    def broadcast(self, data: bytes) -> bytes:
        size = self._tally(len(data))[0]
        buffer = _tensor(data if self.rank == 0 else bytes(size))
        with losing_contact():
            dist.broadcast(buffer, 0)
        return buffer.cpu().numpy().tobytes()

    def _tally(self, number: int) -> list[int]:
        """One number from each rank, on every rank."""
        if self.world_size == 1:
            return [number]
        numbers = torch.zeros(self.world_size, dtype=torch.int64, device=default_device())
        numbers[self.rank] = number
        with losing_contact():
            dist.all_reduce(numbers)
        return numbers.tolist()


def _tensor(data: bytes) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device=default_device())
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(default_device())


@contextmanager
def losing_contact() -> Iterator[None]:
    """Turns the errors of a process group or a store into CheckpointErrors."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, ParakitError):
            raise
        raise CheckpointError(
            "Lost contact with another rank: it has died, or never made this call, as every rank must. "
            f"Whichever checkpoint is on disk is whole. ({error})"
        ) from error
