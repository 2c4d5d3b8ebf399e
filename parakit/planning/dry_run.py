"""What a sharded model will cost each rank, worked out without processes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints, Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.geometry.text import format_bytes, format_count

if TYPE_CHECKING:
    import pandas as pd


def fold_name(name: str) -> str:
    """One name for all repeats of a layer. A closing number stays, since it tells different layers apart.

    >>> fold_name("layers.3.mlp.0")
    'layers.*.mlp.0'
    """
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)


class Holding(NamedTuple):
    """One tensor that the ranks keep for a module."""

    module: str
    kind: str
    spec: TensorSpec


class Traffic(NamedTuple):
    """The bytes of one kind of collective, in one step on one rank. An all-gather counts its result."""

    axis: str
    operation: str
    purpose: str
    bytes: int


@dataclass(frozen=True, repr=False)
class DryRun:
    """The bytes that each rank holds and sends under a plan, from `ShardingPlan.dry_run`.

    `mesh` is the plan's, and `specs` are the model's under it.

    >>> model = torch.nn.Linear(1000, 1000, bias=False, device="meta")
    >>> run = pk.ShardingPlan(pk.Mesh(dp=4), fully_shard="dp").dry_run(model)
    >>> run.bytes_per_rank("gradients").tolist(), run.bytes_per_axis()
    ([1000000, 1000000, 1000000, 1000000], {'dp': 8000000})
    """

    KINDS: ClassVar[tuple[str, ...]] = ("parameters", "buffers", "gradients", "optimizer")

    mesh: Mesh
    specs: ModelSpecs
    holdings: tuple[Holding, ...]
    traffic: tuple[Traffic, ...]
    optimizer: str
    tokens: int | None = None
    lacks_tokens: bool = False

    @property
    def note(self) -> str:
        """What these figures leave out."""
        unknown = " Pass tokens= to count what the split layers send." if self.lacks_tokens else ""
        return f"Activations are not counted, nor are padding and the copies gathered for use.{unknown}"

    def bytes_per_rank(self, kind: str | None = None) -> Ints:
        """The bytes of "parameters", "buffers", "gradients", "optimizer" or all, indexed by rank."""
        if kind is not None and kind not in self.KINDS:
            raise ShardingError(f"A dry run counts {', '.join(map(repr, self.KINDS))}, not {kind!r}.")
        return self._total(holding.spec for holding in self.holdings if kind in (None, holding.kind))

    def bytes_per_axis(self) -> dict[str, int]:
        """The bytes of one rank's collectives in one step, by mesh axis."""
        totals: Counter[str] = Counter()
        for row in self.traffic:
            totals[row.axis] += row.bytes
        return dict(totals)

    def to_frame(self, *, by: Literal["rank", "module", "axis"] = "rank") -> pd.DataFrame:
        """Bytes held by rank; by module, on its fullest rank and with repeats summed; or sent by axis."""
        import pandas as pd

        if by == "axis":
            return pd.DataFrame(list(self.traffic), columns=list(Traffic._fields))
        if by == "rank":
            frame = pd.DataFrame({kind: self.bytes_per_rank(kind) for kind in self.KINDS})
            return frame.assign(total=frame.sum(axis=1)).iloc[sorted(self.mesh.ranks)].rename_axis("rank")
        if by != "module":
            raise ShardingError(f"A dry run has tables by 'rank', 'module' and 'axis', not by {by!r}.")
        modules: dict[str, list[Holding]] = {}
        for holding in self.holdings:
            modules.setdefault(fold_name(holding.module), []).append(holding)
        rows = {}
        for name, held in modules.items():
            totals = np.stack([self._total(h.spec for h in held if h.kind == kind) for kind in self.KINDS])
            busiest = totals[:, totals.sum(axis=0).argmax()]
            rows[name] = [*busiest, busiest.sum()]
        return pd.DataFrame.from_dict(rows, "index", columns=[*self.KINDS, "total"]).rename_axis("module")

    def _total(self, specs: Iterable[TensorSpec]) -> Ints:
        totals = np.zeros(self.mesh.world_size, dtype=np.int64)
        for spec, count in Counter(specs).items():
            held = spec.bytes_per_rank()
            totals[: len(held)] += held * count
        return totals

    def __repr__(self) -> str:
        count = sum(holding.spec.numel for holding in self.holdings if holding.kind == "parameters")
        held = {kind: self.bytes_per_rank(kind) for kind in self.KINDS}
        held["total"] = np.sum(list(held.values()), axis=0)
        busiest = int(held["total"].argmax())
        lines = [f"Dry run of {format_count(count, 'parameter')} on {self.mesh}, with {self.optimizer}"]
        lines.append(f"Held by the fullest rank ({busiest}):")
        lines += [f"  {kind:<12}{format_bytes(sizes[busiest]):>9}" for kind, sizes in held.items()]
        if self.traffic:
            lines.append("Collectives of one rank in one step:")
            lines += [f"  {axis:<12}{format_bytes(size):>9}" for axis, size in self.bytes_per_axis().items()]
        return "\n".join([*lines, self.note])
