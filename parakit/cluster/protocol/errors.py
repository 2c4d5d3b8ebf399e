"""The error of a cell that failed on the ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from parakit.errors import ParakitError


class RankError(ParakitError):
    """Code failed on the ranks. The text gives the root cause first, then what became of the other ranks.

    `ranks` are those at fault, `tracebacks` has the whole traceback of each rank that failed or was stopped,
    `needs_restart` says that the cluster now refuses collectives, and `interrupted` that you interrupted.

    >>> with pk.Cluster(2) as cluster:
    ...     try:
    ...         cluster.execute("1 / (rank - 1)\\ndist.barrier()")
    ...     except pk.RankError as error:
    ...         print(str(error).splitlines()[0], error.ranks, error.needs_restart)
    rank 1 raised ZeroDivisionError: division by zero (1,) False
    """

    def __init__(
        self,
        message: str,
        *,
        ranks: Iterable[int] = (),
        tracebacks: Mapping[int, str] | None = None,
        needs_restart: bool = False,
        interrupted: bool = False,
    ) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))
        self.tracebacks = dict(tracebacks or {})
        self.needs_restart = needs_restart
        self.interrupted = interrupted

    def _render_traceback_(self) -> list[str]:
        # IPython shows this instead of the notebook's own frames, which say nothing about the fault.
        return [f"\x1b[31mRankError\x1b[0m: {self}"]
