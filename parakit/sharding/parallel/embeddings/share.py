"""A sharded table, as one rank sees it."""

from __future__ import annotations

import torch.distributed as dist
from torch import nn

from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel.collectives import chunk_sizes
from parakit.sharding.plan.styles import Colwise, Rowwise, Style, Tablewise

Table = nn.Embedding | nn.EmbeddingBag


class Share:
    """A table under a style, as one rank sees it. Lists by rank follow `members`."""

    def __init__(
        self, name: str, table: Table, style: Style, mesh: Mesh, batch: tuple[str, ...], scale: float
    ) -> None:
        self.table, self.style, self.mesh = table, style, mesh
        self.axes = style.axes(mesh)
        self.members = next(ranks for ranks in mesh.groups(self.axes) if dist.get_rank() in ranks)
        self.index = self.members.index(dist.get_rank())
        self.pooled = isinstance(table, nn.EmbeddingBag)
        self.label = f"the {type(table).__name__}({table.num_embeddings}, {table.embedding_dim})"
        self.label += f" {name!r}" if name else ""

        count, width = len(self.members), table.embedding_dim
        self.rows = max(1, chunk_sizes(table.num_embeddings, count)[0])
        self.widths = chunk_sizes(width, count) if isinstance(style, Colwise) else [width] * count
        self.owner = self.members.index(style.rank) if isinstance(style, Tablewise) else None

        # Twins share a batch. If all are twins, no ids or gradients need travel. Otherwise each twin asks
        # for its own vectors, and the same gradient comes back from each.
        self.twin_axes = tuple(axis for axis in self.axes if axis not in batch and mesh.axis_size(axis) > 1)
        twins = [ranks for ranks in mesh.groups(self.twin_axes) if ranks[1:] and ranks[0] in self.members]
        self.twins = [[self.members.index(rank) for rank in ranks] for ranks in twins]
        self.ids_travel = mesh.axis_size(self.twin_axes) < count
        self.scale = scale / mesh.axis_size(self.twin_axes) if self.ids_travel else scale
        self.has_copies = mesh.axis_size([axis for axis in batch if axis not in self.axes]) > 1

        # Tables of one kind are looked up as one long table.
        self.kind = (type(style).__name__, self.pooled, width, self.twin_axes, self.scale)

    def padding_row(self) -> int | None:
        """The row of this rank's piece that gets no gradient. Bags never ask for theirs."""
        row = None if self.pooled else self.table.padding_idx
        if row is not None and isinstance(self.style, Rowwise):
            return row % self.rows if row // self.rows == self.index else None
        return row if self.owner in (None, self.index) else None
