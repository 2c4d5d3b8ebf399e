"""The forward pass of a sharded table: ids travel to the ranks that hold the rows, and vectors come back."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.collectives import Axis, chunk_sizes
from parakit.sharding.embedding_batch import Batch, IdError, by_owner, read_bags, read_ids
from parakit.sharding.styles import Colwise, Rowwise, Style, Tablewise
from parakit.tensors.compat.dtensor import trained_piece
from parakit.tensors.groups import gather_values

Table = nn.Embedding | nn.EmbeddingBag
_UNWEIGHTED, _WEIGHTED, _LEARNED_WEIGHTS = range(3)


def spanned_axes(style: Style, mesh: Mesh) -> tuple[str, ...]:
    """The axes along which ranks take part in one lookup."""
    return mesh.axis_names if isinstance(style, Tablewise) else (style.axis,)


class _Notice(NamedTuple):
    """What a rank tells each of the others before any ids move."""

    failed: int = 0
    table: int = 0
    ids: int = 0
    outputs: int = 0
    weighting: int = _UNWEIGHTED
    digest: int = 0


class Lookup:
    """Stands in for a table's `forward`. Every rank that it spans calls it, with a batch of any size."""

    def __init__(
        self, name: str, table: Table, style: Style, mesh: Mesh, batch: tuple[str, ...], scale: float
    ) -> None:
        self.name, self.table, self.style, self.mesh = name, table, style, mesh
        self.axes = spanned_axes(style, mesh)
        self.pooled = isinstance(table, nn.EmbeddingBag)
        self.twin_axes = tuple(axis for axis in self.axes if axis not in batch and mesh.axis_size(axis) > 1)
        self.in_place = not isinstance(style, Tablewise) and style.axis not in batch
        # Twins bring the same ids. Where each of them asks for its vectors, the gradient comes that often.
        self.scale = scale if self.in_place else scale / mesh.axis_size(self.twin_axes)
        self.members = {rank: ranks for ranks in mesh.groups(self.axes) for rank in ranks}[dist.get_rank()]
        self.rows = max(1, chunk_sizes(table.num_embeddings, len(self.members))[0])
        self.columns = chunk_sizes(table.embedding_dim, len(self.members))
        twins = [ranks for ranks in mesh.groups(self.twin_axes) if ranks[1:] and ranks[0] in self.members]
        self.twins = [[self.members.index(rank) for rank in ranks] for ranks in twins]
        self.signature = zlib.crc32(self._label().encode())

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        axis = Axis(self.mesh, self.axes)
        try:
            read: Any = read_bags if self.pooled else read_ids
            batch = read(self.table, input, *args, **kwargs)
            requests, order = self._divide(batch)
            notices = self._notices(batch, requests)
        except Exception as error:
            self._swap(axis, [_Notice(failed=1)] * axis.size)
            raise self._failure(axis, error) from None
        notices = self._swap(axis, notices)
        self._check(axis, notices)

        if self.in_place:
            vectors = self._look_up_in_place(axis, batch, requests[axis.index], order)
        else:
            vectors = self._look_up_remotely(axis, batch, requests, order, notices)
        if batch.lengths is None:
            return vectors.view(*input.shape, self.table.embedding_dim)
        if self.table.mode == "mean":
            return vectors / batch.lengths.clamp(min=1).unsqueeze(1)
        return vectors

    def _divide(self, batch: Batch) -> tuple[list[Batch], Tensor | None]:
        """What to ask of each rank; for rows, also where each of those ids stands in the batch."""
        if isinstance(self.style, Rowwise):
            return by_owner(batch, self.rows, len(self.members))
        if isinstance(self.style, Colwise):
            return [batch] * len(self.members), None
        nothing = Batch(*(None if part is None else part[:0] for part in vars(batch).values()))  # type: ignore[arg-type]
        return [batch if rank == self.style.rank else nothing for rank in self.members], None

    def _notices(self, batch: Batch, requests: list[Batch]) -> list[_Notice]:
        weighting = _UNWEIGHTED
        if batch.weights is not None:
            weighting = _LEARNED_WEIGHTS if batch.weights.requires_grad else _WEIGHTED
        digest = _digest(batch, weighting) if self.twins else 0
        return [_Notice(0, self.signature, len(r.ids), r.outputs, weighting, digest) for r in requests]

    def _swap(self, axis: Axis, notices: list[_Notice]) -> list[_Notice]:
        outgoing = torch.tensor(notices, dtype=torch.int64, device=self.table.weight.device)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=axis.group)
        return [_Notice(*row) for row in incoming.tolist()]

    def _check(self, axis: Axis, notices: list[_Notice]) -> None:
        if any(notice.failed for notice in notices):
            raise self._failure(axis, None)
        if any(notice.table != self.signature for notice in notices):
            raise ShardingError(
                f"This rank is looking up {self._label()}, while another is looking up a different table. "
                "Every rank must call the same tables in the same order, if need be with an empty batch."
            )
        for first, *others in self.twins:
            for other in others:
                if notices[first].digest != notices[other].digest:
                    raise ShardingError(
                        f"Ranks {self.members[first]} and {self.members[other]} brought different ids to "
                        f"{self._label()}, but the plan has them share a batch. If they have their own, "
                        f"add {', '.join(map(repr, self.twin_axes))} to the plan's batch=."
                    )

    def _failure(self, axis: Axis, error: Exception | None) -> ShardingError:
        """The first rank's error, for every rank to raise."""
        faults = gather_values(error and (isinstance(error, IdError), str(error)), axis.group)
        rank, (is_id, cause) = min((r, fault) for r, fault in zip(self.members, faults, strict=True) if fault)
        return (IdError if is_id else ShardingError)(f"Rank {rank} cannot look up {self._label()}: {cause}")

    def _label(self) -> str:
        kind = "EmbeddingBag" if self.pooled else "Embedding"
        label = f"{kind}({self.table.num_embeddings}, {self.table.embedding_dim})"
        return f"{self.name!r}, an {label}" if self.name else f"an {label}"

    def _look_up_in_place(self, axis: Axis, batch: Batch, mine: Batch, order: Tensor | None) -> Tensor:
        """All ranks have the same ids, so none need travel."""
        if batch.weights is not None:
            batch = Batch(batch.ids, batch.lengths, axis.fan_out(batch.weights))
            mine = self._divide(batch)[0][axis.index]
        vectors = self._serve(axis, mine)
        if order is None:
            return axis.join(vectors, 1, self.columns)
        if not self.pooled:
            places = (batch.ids // self.rows == axis.index).nonzero().squeeze(1)
            vectors = vectors.new_zeros(batch.outputs, vectors.shape[1]).index_copy_(0, places, vectors)
        return axis.sum(vectors)

    def _look_up_remotely(
        self, axis: Axis, batch: Batch, requests: list[Batch], order: Tensor | None, notices: list[_Notice]
    ) -> Tensor:
        answers = self._serve(axis, self._receive(axis, requests, notices))
        served = [notice.outputs for notice in notices]
        if isinstance(self.style, Colwise):
            return axis.exchange(answers, 0, served, 1, self.columns)
        vectors = _Send.apply(answers, served, [request.outputs for request in requests], axis.group)
        if order is None:
            return vectors
        if self.pooled:
            return vectors.view(axis.size, batch.outputs, vectors.shape[1]).sum(0, dtype=vectors.dtype)
        return torch.empty_like(vectors).index_copy_(0, order, vectors)

    def _receive(self, axis: Axis, requests: list[Batch], notices: list[_Notice]) -> Batch:
        """The requests of all ranks to this one, joined."""
        parts = [[r.ids] if r.lengths is None else [r.ids, r.lengths] for r in requests]
        sizes = [[n.ids, n.outputs] if self.pooled else [n.ids] for n in notices]
        outgoing = torch.cat([tensor for part in parts for tensor in part])
        sent = [sum(map(len, part)) for part in parts]
        incoming = _send(outgoing, sent, [sum(size) for size in sizes], axis.group)
        if not self.pooled:
            return Batch(incoming)
        pieces = incoming.split([count for size in sizes for count in size])
        joined = Batch(torch.cat(pieces[0::2]), torch.cat(pieces[1::2]))
        if weighting := max(notice.weighting for notice in notices):
            # If one rank sends weights, or awaits their gradient, all must.
            ones = {"dtype": self.table.weight.dtype, "device": incoming.device}
            weights = torch.cat(
                [torch.ones(len(r.ids), **ones) if r.weights is None else r.weights for r in requests]  # type: ignore[call-overload]
            )
            if weighting == _LEARNED_WEIGHTS:
                weights.requires_grad_()
            counts = [len(request.ids) for request in requests]
            joined.weights = _Send.apply(weights, counts, [notice.ids for notice in notices], axis.group)
        return joined

    def _serve(self, axis: Axis, batch: Batch) -> Tensor:
        """Looks ids up in this rank's piece of the table."""
        weight = trained_piece(self.table.weight)
        if weight.numel() == 0:
            # Nothing to look up, but the backward pass must still come this way for its collectives.
            width = weight.shape[1] if isinstance(self.style, Colwise) else self.table.embedding_dim
            zero = weight.sum() if batch.weights is None else weight.sum() + batch.weights.sum() * 0
            return zero.to(weight.dtype).expand(batch.outputs, width)
        if batch.lengths is None:
            padding = self.table.padding_idx
            if padding is not None and isinstance(self.style, Rowwise):
                padding = padding % self.rows if padding // self.rows == axis.index else None
            vectors = F.embedding(batch.ids, weight, padding)
        else:
            vectors = F.embedding_bag(
                batch.ids,
                weight,
                batch.lengths.cumsum(0) - batch.lengths,
                mode="max" if self.table.mode == "max" else "sum",
                per_sample_weights=None
                if batch.weights is None
                else _scale_grad(batch.weights, 1 / self.scale),
            )
        # Scaling here is cheaper than scaling the table's gradient.
        return _scale_grad(vectors, self.scale)


class _Send(torch.autograd.Function):
    """Sends consecutive rows to each rank, without the copies that cutting and joining would make."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = (received, sent, group)
        return _send(x, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Send.apply(grad, *ctx.way_back), None, None, None


def _send(x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    incoming = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(incoming, x.contiguous(), received, sent, group=group)
    return incoming


def _scale_grad(x: Tensor, factor: float) -> Tensor:
    if factor == 1 or not x.requires_grad:
        return x
    x = x.view_as(x)
    x.register_hook(lambda grad: grad * factor)
    return x


def _digest(batch: Batch, weighting: int) -> int:
    """A number that differs between batches that differ in their ids, their bags or their order."""
    sums = [weighting]
    for numbers in (batch.ids, batch.lengths):
        if numbers is not None:
            places = torch.arange(1, len(numbers) + 1, device=numbers.device)
            sums += [len(numbers), int(((numbers + 1) * (places * 0x9E3779B1 % 0xFFFFFFFB)).sum())]
    return hash(tuple(sums))
