"""One call of one sharded table, on one rank: what it asks of the others, and how it answers them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints, Mesh
from parakit.sharding.collectives import chunk_sizes
from parakit.sharding.embeddings.batch import NOTHING, Batch, IdError, by_owner, read_bags, read_ids
from parakit.sharding.embeddings.kernels import Reading, sum_rows
from parakit.sharding.styles import Colwise, Rowwise, Style, Tablewise
from parakit.tensors.compat.dtensor import local_tensor, with_piece

Table = nn.Embedding | nn.EmbeddingBag
Parcels = Sequence[Tensor]  # A flat tensor for each rank.
UNWEIGHTED, WEIGHTED, LEARNED_WEIGHTS = range(3)
_NO_IDS, _NO_BAGS = Batch(NOTHING, NOTHING), Batch(NOTHING, NOTHING, NOTHING)


def spanned_axes(style: Style, mesh: Mesh) -> tuple[str, ...]:
    """The axes along which ranks take part in one lookup."""
    return mesh.axis_names if isinstance(style, Tablewise) else (style.axis,)


class Share:
    """A table under a style, as one rank sees it. Lists by rank follow `members`."""

    def __init__(
        self, name: str, table: Table, style: Style, mesh: Mesh, batch: tuple[str, ...], scale: float
    ) -> None:
        self.table, self.style, self.mesh = table, style, mesh
        self.axes = spanned_axes(style, mesh)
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

    def divide(self, batch: Batch) -> list[Batch]:
        """The request to each rank."""
        if isinstance(self.style, Rowwise):
            return by_owner(batch, self.rows, len(self.members))
        if self.owner is None:
            return [batch] * len(self.members)
        requests = [_NO_BAGS if self.pooled else _NO_IDS] * len(self.members)
        requests[self.owner] = batch
        return requests

    def padding_row(self) -> int | None:
        """The row of this rank's piece that gets no gradient. Bags never ask for theirs."""
        row = None if self.pooled else self.table.padding_idx
        if row is not None and isinstance(self.style, Rowwise):
            return row % self.rows if row // self.rows == self.index else None
        return row


class Notice(NamedTuple):
    """What a rank says of its request, ahead of the ids."""

    ids: int
    outputs: int
    weighting: int
    digest: int


class Call:
    """The steps of a call, in their order. Between them, what one returns travels and the next takes it."""

    def __init__(self, share: Share, args: Any, kwargs: Any) -> None:
        read: Any = read_bags if share.pooled else read_ids
        try:
            self.batch, self.shape, self.weights = read(share.table, *args, **kwargs)
        except Exception as error:
            kind = IdError if isinstance(error, IdError) else ShardingError
            raise kind(f"Rank {dist.get_rank()} cannot look up {share.label}: {error}") from None
        self.share, self.table = share, share.table.weight
        self.requests = share.divide(self.batch)
        self.answer_sizes = [r.outputs * width for r, width in zip(self.requests, share.widths, strict=True)]

    def notices(self) -> list[tuple[int, ...]]:
        weighting = UNWEIGHTED if self.weights is None else WEIGHTED + self.weights.requires_grad
        digest = self.batch.digest() + (weighting << 32) if self.share.twins else 0
        return [(len(request.ids), request.outputs, weighting, digest) for request in self.requests]

    def hear(self, notices: list[Notice]) -> None:
        """Takes the notices of all ranks to this one."""
        share = self.share
        for first, *others in share.twins:
            for other in others:
                if notices[first].digest != notices[other].digest:
                    raise ShardingError(
                        f"Ranks {share.members[first]} and {share.members[other]} brought different ids to "
                        f"{share.label}, but the plan has them share a batch. If they have their own, add "
                        f"{', '.join(map(repr, share.twin_axes))} to the plan's batch=."
                    )
        self.ids_served = [notice.ids for notice in notices]
        self.sizes_served = [notice.outputs * share.widths[share.index] for notice in notices]
        self.outputs_served = sum(notice.outputs for notice in (notices if share.ids_travel else notices[:1]))
        # If one rank sends weights, or awaits their gradient, all must.
        weighting = max(notice.weighting for notice in notices)
        self.learns_weights = weighting == LEARNED_WEIGHTS
        self.is_differentiable = self.learns_weights or self.table.requires_grad
        if weighting and self.weights is None:
            count = self.batch.places.max(initial=-1) + 1
            self.weights = torch.ones(int(count), dtype=self.table.dtype, device=self.table.device)
        if self.learns_weights and not self.weights.requires_grad:
            self.weights = self.weights.detach().requires_grad_()

    def weights_asked(self) -> Parcels:
        return self.weights[self._places()].split_with_sizes([len(request.ids) for request in self.requests])

    def answer(self, ids: Ints, lengths: Ints | None, weights: Tensor | None) -> Parcels:
        """Looks the ids of all ranks up in this rank's piece. Bags are summed, even under mode="mean"."""
        piece = local_tensor(self.table).detach()
        if self.share.owner not in (None, self.share.index):
            self._reading = None
            return [piece.view(0)] * len(self.requests)
        self._reading = Reading(ids, lengths, weights, piece.device)
        take_max = self.share.pooled and self.share.table.mode == "max"
        return self._to_askers(self._reading.vectors(piece, take_max).view(-1), self.sizes_served)

    def assemble(self, answers: Parcels) -> Tensor:
        """A vector for each id or bag, in a tensor that is no view."""
        share, count, width = self.share, self.batch.outputs, self.share.table.embedding_dim
        if share.owner is not None:
            return answers[share.owner].view(count, width).clone()
        if isinstance(share.style, Colwise):
            return torch.cat([part.view(count, w) for part, w in zip(answers, share.widths, strict=True)], 1)
        targets = self._targets()
        vectors = torch.cat(list(answers)).view(len(targets), width)
        return sum_rows(vectors, targets, count)

    def finish(self, vectors: Tensor) -> Tensor:
        """What the plain table would return."""
        if self.batch.lengths is None:
            return vectors.view(*self.shape, vectors.shape[1])
        if self.share.table.mode == "mean":
            return vectors / torch.from_numpy(self.batch.lengths.clip(1)[:, None]).to(vectors.device)
        return vectors

    def spread(self, grad: Tensor) -> Parcels:
        """The gradient of each rank's answer."""
        share = self.share
        if isinstance(share.style, Colwise):
            return [part.reshape(-1) for part in grad.split_with_sizes(share.widths, 1)]
        if isinstance(share.style, Rowwise):
            grad = grad.index_select(0, torch.from_numpy(self._targets()).to(grad.device))
        return grad.reshape(-1).split_with_sizes(self.answer_sizes)

    def take_gradient(self, parts: Parcels) -> tuple[Tensor | None, Parcels]:
        """The gradient of the table, and those of each rank's weights if they are learned."""
        share, piece = self.share, local_tensor(self.table)
        if self._reading is None:
            gradient = with_piece(self.table, piece.new_empty(piece.shape))
            return gradient, [piece.view(0)] * len(self.requests) if self.learns_weights else ()
        grad = torch.cat(list(parts)).view(self.outputs_served, share.widths[share.index])
        of_weights: Parcels = ()
        if self.learns_weights:
            of_weights = self._to_askers(self._reading.weights_gradient(piece, grad), self.ids_served)
        if not self.table.requires_grad:
            return None, of_weights
        total = self._reading.piece_gradient(piece, grad if share.scale == 1 else grad.mul_(share.scale))
        if (row := share.padding_row()) is not None:
            total[row] = 0
        return with_piece(self.table, total), of_weights

    def weights_gradient(self, parts: Parcels) -> Tensor:
        return torch.zeros_like(self.weights).index_add_(0, self._places(), torch.cat(list(parts)))

    def _to_askers(self, flat: Tensor, sizes: list[int]) -> Parcels:
        return flat.split_with_sizes(sizes) if self.share.ids_travel else [flat] * len(sizes)

    def _targets(self) -> Ints:
        """The output that each vector of the answers, one after another, belongs to."""
        return np.concatenate([request.targets for request in self.requests])

    def _places(self) -> Tensor:
        """Where the ids of the requests, one after another, stood in the input."""
        places = np.concatenate([request.places for request in self.requests])
        return torch.from_numpy(places).to(self.table.device)
