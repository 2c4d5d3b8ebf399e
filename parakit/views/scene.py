"""One tensor as the views see it: its stored chunks, its shards, and the pieces between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Ints, Mesh
from parakit.geometry.shards import Shards
from parakit.geometry.spec import TensorSpec, shards_of
from parakit.geometry.text import format_count, format_ranks
from parakit.planning.chunks import Chunks
from parakit.planning.transfer import Transfer

Role = Literal["chunk", "shard"]


@dataclass(frozen=True, eq=False)
class Side:
    """A tensor's boxes and their ranks: the writer of each chunk, or the holders of each shard."""

    role: Role
    title: str
    spec: TensorSpec
    shards: Shards

    @classmethod
    def held(cls, title: str, spec: TensorSpec) -> Side:
        return cls("shard", title, spec, shards_of(spec))

    @classmethod
    def stored(cls, title: str, spec: TensorSpec, chunks: Chunks) -> Side:
        return cls("chunk", title, spec, Shards(chunks.boxes, np.arange(len(chunks)), chunks.ranks))

    @property
    def is_partial(self) -> bool:
        return self.role == "shard" and bool(self.spec.partial)

    @cached_property
    def idle_ranks(self) -> Ints:
        """The ranks of the mesh that have no box."""
        ranks = self.spec.layout.mesh.grid.ravel()
        return np.sort(ranks[~np.isin(ranks, self.shards.ranks, kind="table")])

    @cached_property
    def marks(self) -> dict[str, str]:
        """What is special about these boxes, by kind."""
        marks, sizes = {}, self.shards.boxes.sizes
        replicated = [axis for axis in self.spec.layout.replicated_axes if axis not in self.spec.partial]
        copies = int(self.shards.replica_counts.max(initial=0))
        copies //= self.spec.layout.mesh.axis_size(self.spec.partial)
        if copies > 1:
            along = f" over {', '.join(replicated)}" if replicated else ""
            marks["replicated"] = f"replicated ×{copies:,}{along}"
        if self.is_partial:
            marks["partial"] = f"partial Σ over {', '.join(self.spec.partial)}"
        for dim in np.flatnonzero((sizes != sizes[:1]).any(axis=0))[:1]:
            marks["uneven"] = f"uneven: {sizes[:, dim].min():,} to {sizes[:, dim].max():,} in dim {dim}"
        if len(self.idle_ranks):
            verb = "empty on" if self.role == "shard" else "none from"
            marks["empty"] = f"{verb} {name_ranks(self.idle_ranks)}"
        return marks


@dataclass(frozen=True, eq=False)
class Scene:
    """The sides of a tensor in reading order. `stored_name` is its name in the checkpoint."""

    name: str
    sides: tuple[Side, ...]
    transfer: Transfer | None = None
    stored_name: str | None = None

    @property
    def spec(self) -> TensorSpec:
        return self.sides[-1].spec

    def side(self, role: str | None) -> Side | None:
        return next((side for side in self.sides if side.role == role), None)

    def telling_dims(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The two dims (fewer, if the shape has fewer) that show most of the cuts."""
        boxes = [side.shards.boxes for side in self.sides if side.spec.shape == shape]

        def interest(dim: int) -> tuple[int, int]:
            return sum(len(np.unique(some.offsets[:, dim])) for some in boxes), shape[dim]

        return tuple(sorted(sorted(range(len(shape)), key=interest, reverse=True)[:2]))


def name_ranks(ranks: Ints, *, longest: int = 24) -> str:
    """The ranks one by one, or their number where that list would be long."""
    listed = format_ranks(ranks.tolist())
    return listed if len(listed) <= longest else format_count(len(ranks), "rank")


def name_shape(shape: Sequence[int]) -> str:
    return " × ".join(f"{size:,}" for size in shape) or "scalar"


def name_mesh(mesh: Mesh) -> str:
    return " × ".join(f"{axis}={size}" for axis, size in mesh.axes.items())


def name_layout(layout: Layout) -> str:
    """The axes of each dim, as they are typed in the explorer."""
    if not layout.is_regular:
        return "irregular"
    dims = [f"({', '.join(axes)})" if len(axes) > 1 else "".join(axes) or "None" for axes in layout.dims]
    return ", ".join(dims) or "replicated"
