"""One call of sharded tables of one kind, on one rank: what it asks of the others, and how it answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints
from parakit.sharding.parallel.embeddings.batch import Batch, by_row, by_table, slices
from parakit.sharding.parallel.embeddings.inputs import IdError, Input, join, read_bags, read_ids
from parakit.sharding.parallel.embeddings.kernels import Reading, place_rows, sum_rows
from parakit.sharding.parallel.embeddings.messages import Parcel
from parakit.sharding.parallel.embeddings.share import Share
from parakit.sharding.plan.styles import Colwise, Rowwise
from parakit.tensors.compat.dtensor import local_tensor, with_piece

UNWEIGHTED, WEIGHTED, LEARNED_WEIGHTS = range(3)
NOTICE_SIZE = 4  # What a rank says of each table, ahead of the ids: ids, outputs, weighting and digest.


class Order(NamedTuple):
    """A table, and the arguments that it is called with."""

    share: Share
    args: Any
    kwargs: Any


def _read(orders: Sequence[Order]) -> tuple[list[Input], Batch]:
    read: Any = read_bags if orders[0].share.pooled else read_ids
    try:
        inputs = [read(share.table, *args, **kwargs) for share, args, kwargs in orders]
        return inputs, join([order.share.table for order in orders], inputs)
    except Exception as error:
        if len(orders) > 1:
            for order in orders:
                _read([order])
        kind = IdError if isinstance(error, IdError) else ShardingError
        raise kind(f"Rank {dist.get_rank()} cannot look up {orders[0].share.label}: {error}") from None


class Call:
    """The steps of a call, in their order. Between them, what one returns travels and the next takes it.

    The tables share a `kind`, and all or none are frozen. Whole tables come in the order of their owners.
    """

    def __init__(self, orders: Sequence[Order]) -> None:
        self.shares = [order.share for order in orders]
        self.share = share = self.shares[0]  # For all that the tables have in common.
        self.tables = [each.table.weight for each in self.shares]
        self.trained = self.tables[0].requires_grad
        self._inputs, self._batch = _read(orders)
        ranks = len(share.members)
        if isinstance(share.style, Rowwise):
            self.requests = by_row(self._batch, [each.rows for each in self.shares], ranks)
        elif isinstance(share.style, Colwise):
            self.requests = [self._batch] * ranks
        else:
            self.requests = by_table(self._batch, [each.owner or 0 for each in self.shares], ranks)
        self.ids_asked = [len(request.ids) for request in self.requests]
        self.sizes_asked = [
            len(request.ids if request.lengths is None else request.lengths) * width
            for request, width in zip(self.requests, share.widths, strict=True)
        ]

    def notices(self) -> Ints:
        """By rank and table."""
        notices = np.zeros((len(self.requests), len(self.tables), NOTICE_SIZE), np.int64)
        notices[..., 0] = [request.counts for request in self.requests]
        notices[..., 1] = [request.outputs for request in self.requests]
        weights = [given.weights for given in self._inputs]
        notices[..., 2] = [UNWEIGHTED if each is None else WEIGHTED + each.requires_grad for each in weights]
        if self.share.twins:
            notices[..., 3] = self._batch.digests()
        return notices

    def hear(self, notices: Ints) -> None:
        """Takes the notices of all ranks to this one."""
        share = self.share
        for first, *others in share.twins:
            for other, table in np.argwhere((notices[others, :, 2:] != notices[first, :, 2:]).any(2))[:1]:
                raise ShardingError(
                    f"Ranks {share.members[first]} and {share.members[others[other]]} brought different ids "
                    f"to {self.shares[table].label}, but the plan has them share a batch. If they have their "
                    f"own, add {', '.join(map(repr, share.twin_axes))} to the plan's batch=."
                )
        self._served = notices if share.ids_travel else notices[:1]
        self.ids_served, self.outputs_served = notices[..., :2].sum(1).T.tolist()
        self.sizes_served = [count * share.widths[share.index] for count in self.outputs_served]
        # If one rank sends weights, or awaits their gradient, all must.
        weighting = notices[..., 2].max(0).tolist()
        self.learns_weights = LEARNED_WEIGHTS in weighting
        self.differentiable = [self.trained or kind == LEARNED_WEIGHTS for kind in weighting]
        self.weights = self._all_weights() if any(weighting) else None

    def _all_weights(self) -> Tensor:
        like = local_tensor(self.tables[0])
        weights = torch.cat(
            [like.new_ones(len(x.ids)) if x.weights is None else x.weights for x in self._inputs]
        )
        return weights if weights.requires_grad else weights.requires_grad_(self.learns_weights)

    def weights_asked(self) -> Parcel:
        assert self.weights is not None
        return Parcel(self.weights[self._places()], self.ids_asked, self.ids_served)

    def answer(self, ids: Ints, lengths: Ints | None, weights: Tensor | None) -> Parcel:
        """Looks the ids of all ranks up in this rank's pieces. Bags are summed, even under mode="mean"."""
        self._reading = Reading(ids, lengths, weights, self._served[..., 0], self._served[..., 1])
        take_max = self.share.pooled and self.share.table.mode == "max"
        vectors = self._reading.vectors([piece.detach() for piece in self._pieces()], take_max)
        return Parcel(self._for_askers(vectors.view(-1)), self.sizes_served, self.sizes_asked)

    def assemble(self, answers: Tensor) -> Sequence[Tensor]:
        """For each table a vector for each id or bag, in a tensor that autograd takes for no view."""
        share, outputs = self.share, self._batch.outputs.tolist()
        count, width = sum(outputs), share.table.embedding_dim
        if isinstance(share.style, Colwise):
            parts = zip(answers.split_with_sizes(self.sizes_asked), share.widths, strict=True)
            vectors = torch.cat([part.view(count, columns) for part, columns in parts], 1)
        elif isinstance(share.style, Rowwise):
            self._targets = np.concatenate([request.targets for request in self.requests])
            rows = answers.view(len(self._targets), width)
            vectors = (
                sum_rows(rows, self._targets, count) if share.pooled else place_rows(rows, self._targets)
            )
        else:
            vectors = answers.view(count, width)
        return [
            each if len(given.shape) == 1 else each.view(*given.shape, width).detach()
            for each, given in zip(vectors.unsafe_split_with_sizes(outputs), self._inputs, strict=True)
        ]

    def finish(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        """What the plain tables would return."""
        results = list(vectors)
        if self._batch.lengths is None:
            return results
        for index, bags in enumerate(slices(self._batch.outputs.tolist())):
            if self.shares[index].table.mode == "mean":
                sizes = torch.from_numpy(self._batch.lengths[bags, None].clip(1))
                results[index] = results[index] / sizes.to(results[index].device)
        return results

    def spread(self, grads: Sequence[Tensor]) -> Parcel:
        """The gradient of each rank's answer, as a copy."""
        share = self.share
        grad = torch.cat(
            [each if each.ndim == 2 else torch.atleast_2d(each).flatten(0, -2) for each in grads]
        )
        if isinstance(share.style, Colwise):
            flat = grad.new_empty(grad.numel())
            parts = zip(flat.split_with_sizes(self.sizes_asked), grad.split(share.widths, 1), strict=True)
            for place, part in parts:
                place.view(part.shape).copy_(part)
            grad = flat
        elif isinstance(share.style, Rowwise):
            grad = grad.index_select(0, torch.from_numpy(self._targets).to(grad.device))
        return Parcel(grad.reshape(-1), self.sizes_asked, self.sizes_served)

    def take_gradient(self, flat: Tensor) -> tuple[list[Tensor | None], Parcel | None]:
        """The gradients of the tables, and those of each rank's weights if they are learned."""
        share, pieces = self.share, self._pieces()
        grad = flat.view(int(self._served[..., 1].sum()), share.widths[share.index])
        of_weights = None
        if self.learns_weights:
            products = self._for_askers(self._reading.weights_gradient(pieces, grad))
            of_weights = Parcel(products, self.ids_served, self.ids_asked)
        if not self.trained:
            return [None] * len(pieces), of_weights
        total = self._reading.gradient(pieces, grad if share.scale == 1 else grad.mul_(share.scale))
        parts = total.unsafe_split_with_sizes([piece.shape[0] for piece in pieces])
        of_tables: list[Tensor | None] = []
        for each, table, piece, part in zip(self.shares, self.tables, pieces, parts, strict=True):
            if (row := each.padding_row()) is not None:
                part[row] = 0
            of_tables.append(with_piece(table, part if part.shape == piece.shape else part.view(piece.shape)))
        return of_tables, of_weights

    def weights_gradient(self, flat: Tensor) -> Tensor:
        assert self.weights is not None
        return torch.zeros_like(self.weights).index_add_(0, self._places(), flat)

    def _pieces(self) -> list[Tensor]:
        return [local_tensor(table) for table in self.tables]

    def _for_askers(self, flat: Tensor) -> Tensor:
        return flat if self.share.ids_travel else flat.repeat(len(self.requests))

    def _places(self) -> Tensor:
        """Where the ids of the requests, one after another, stood in the input."""
        places = np.concatenate([request.places for request in self.requests])
        return torch.from_numpy(places).to(self.tables[0].device)
