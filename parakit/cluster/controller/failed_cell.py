"""Which ranks hold the frames of the last failure."""

from __future__ import annotations

import time
from typing import NamedTuple

from parakit.cluster.controller.job import Job
from parakit.errors import ParakitError
from parakit.geometry.text import format_ranks


class FailedCell(NamedTuple):
    ranks: tuple[int, ...] = ()  # those at fault first
    when: float = 0.0

    def after(self, job: Job) -> FailedCell:
        """This job's failure, or else what the ranks have not released of the earlier one."""
        if holders := [rank for rank, outcome in job.outcomes.items() if outcome.has_frames]:
            at_fault = job.at_fault or job.root_causes.keys()
            return FailedCell(
                tuple(sorted(holders, key=lambda rank: (rank not in at_fault, rank))), time.monotonic()
            )
        released = {rank for rank, outcome in job.outcomes.items() if not outcome.holds_frames}
        return self._replace(ranks=tuple(rank for rank in self.ranks if rank not in released))

    def choose(self, among: tuple[int, ...]) -> int:
        """Of these ranks, the one most worth a look."""
        if not self.ranks:
            raise ParakitError(
                "The ranks hold no frames of a failed cell. They keep those of the last one until they train "
                "again, restart, or you call release_frames()."
            )
        for rank in self.ranks:
            if rank in among:
                return rank
        raise ParakitError(
            f"The last failure left no frames on {format_ranks(among)}, where the cell had ended or never "
            f"ran. Choose from {format_ranks(self.ranks)}."
        )
