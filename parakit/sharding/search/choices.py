"""One point among the plans that a search goes through."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from parakit.geometry.mesh import Mesh
from parakit.sharding.plan.pipeline import SCHEDULES, Pipeline

# From outer to inner: the more an axis sends, the closer its ranks lie.
ROLES = ("pp", "rep", "dp", "ep", "cp", "tp")


class Choice(NamedTuple):
    """The size of each axis, and the options that go with them."""

    pp: int = 1
    rep: int = 1
    dp: int = 1
    ep: int = 1
    cp: int = 1
    tp: int = 1
    sequence: bool = False
    recompute: tuple[Any, ...] = ()  # Classes of modules.
    microbatches: int = 1
    schedule: str = ""
    stages_per_rank: int = 1
    reduce_once: bool = True

    @property
    def mesh(self) -> Mesh:
        return _mesh(self[: len(ROLES)])

    @property
    def shares(self) -> int:
        """The parts into which the batch is split."""
        return self.rep * self.dp * self.ep

    @property
    def shards(self) -> int:
        """The parts into which FSDP splits a parameter."""
        return self.dp * self.ep * self.cp

    @property
    def merged(self) -> Choice:
        """The same for all plans that differ only in how their data axes treat parameters and gradients."""
        return self._replace(rep=1, dp=self.rep * self.dp, reduce_once=True)

    def rows_of(self, rows: int) -> int:
        """The most of a global batch that a rank gets."""
        return -(-rows // self.shares)

    def microbatch_rows(self, rows: int) -> int:
        """Those of the first and largest microbatch."""
        return -(-self.rows_of(rows) // self.microbatches)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of auto_plan."""
        options: dict[str, Any] = {"sequence": "tp"} if self.sequence else {}
        if self.recompute:
            options["recompute"] = set(self.recompute)
        if self.pp > 1:
            is_usual = self.stages_per_rank == SCHEDULES[self.schedule].stages_per_rank
            options["pipeline"] = Pipeline(
                "pp",
                schedule=self.schedule,
                stages_per_rank=None if is_usual else self.stages_per_rank,
                microbatches=1 if self.microbatches == 1 else None,  # The plan's own 1 means the default.
            )
        if self.microbatches > 1:
            options["microbatches"] = self.microbatches
        if not self.reduce_once:
            options["reduce_once"] = False
        return options

    @property
    def label(self) -> str:
        several = f" ×{self.stages_per_rank}" if self.stages_per_rank > 1 else ""
        words = [
            "sequence parallel" if self.sequence else "",
            f"recompute {' and '.join(kind.__name__ for kind in self.recompute)}" if self.recompute else "",
            self.schedule + several,
            f"{self.microbatches} microbatches" if self.microbatches > 1 else "",
            "" if self.reduce_once else "each reduced",
        ]
        return ", ".join(filter(None, words))


@functools.lru_cache(maxsize=2**14)
def _mesh(sizes: tuple[int, ...]) -> Mesh:
    """Without its idle axes, except that mixed precision needs a data axis."""
    named = dict(zip(ROLES, sizes, strict=True))
    has_data = any(named[role] > 1 for role in ("rep", "dp", "ep", "cp"))
    return Mesh({role: size for role, size in named.items() if size > 1 or (role == "dp" and not has_data)})
