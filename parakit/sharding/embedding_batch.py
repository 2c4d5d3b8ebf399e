"""A rank's ids in one checked form, and their division among the ranks that hold a table's rows."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from parakit.errors import ShardingError


class IdError(ShardingError, IndexError):
    """An id that its table does not have."""


@dataclass
class Batch:
    """Flat ids. For bags also how many are in each, and perhaps a weight for each id."""

    ids: Tensor
    lengths: Tensor | None = None
    weights: Tensor | None = None

    @property
    def outputs(self) -> int:
        """The number of vectors that it asks for."""
        return len(self.ids if self.lengths is None else self.lengths)


def read_ids(table: nn.Embedding, input: Tensor) -> Batch:
    """The arguments of an Embedding, checked."""
    return Batch(_checked_ids(table, input))


def read_bags(
    table: nn.EmbeddingBag,
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> Batch:
    """The arguments of an EmbeddingBag, checked, without the padding ids."""
    ids, weights = _checked_ids(table, input), per_sample_weights
    if input.ndim == 2 and offsets is None:
        lengths = ids.new_full(input.shape[:1], input.shape[1])
    elif input.ndim == 1 and offsets is not None:
        lengths = _lengths(offsets, len(ids), table.include_last_offset).to(ids.device)
    else:
        raise ShardingError(
            f"it got {input.ndim}-D ids {'without' if offsets is None else 'with'} offsets. "
            "Pass 1-D ids with offsets, or 2-D ids without."
        )
    if weights is not None:
        if table.mode != "sum":
            raise ShardingError(f"per_sample_weights need mode='sum', but its mode is {table.mode!r}.")
        if weights.shape != input.shape or weights.dtype != table.weight.dtype:
            raise ShardingError(
                f"per_sample_weights need the ids' shape {tuple(input.shape)} and the table's "
                f"{table.weight.dtype}, but have {tuple(weights.shape)} and {weights.dtype}."
            )
        weights = weights.reshape(-1)
    if table.padding_idx is not None:
        kept = ids != table.padding_idx
        lengths = torch.bincount(_bag_of_each_id(lengths, len(ids))[kept], minlength=len(lengths))
        ids, weights = ids[kept], None if weights is None else weights[kept]
    return Batch(ids, lengths, weights)


def by_owner(batch: Batch, rows: int, owners: int) -> tuple[list[Batch], Tensor]:
    """What to ask of each owner of `rows` consecutive rows, and the places in `batch` of those ids.

    The ids count from their owner's first row. Every owner gets every bag, so some of those are empty.
    """
    owner = batch.ids // rows
    order = owner.to(torch.uint8 if owners <= 256 else torch.int32).argsort(stable=True)
    counts = torch.bincount(owner, minlength=owners).tolist()
    ids = batch.ids.sub(owner, alpha=rows).index_select(0, order)
    requests = [Batch(part) for part in ids.split(counts)]
    if batch.lengths is not None:
        bags = len(batch.lengths)
        cells = _bag_of_each_id(batch.lengths, len(ids)).add_(owner, alpha=bags)
        table = torch.bincount(cells, minlength=owners * bags).view(owners, bags)
        for request, lengths in zip(requests, table, strict=True):
            request.lengths = lengths
    if batch.weights is not None:
        for request, weights in zip(requests, batch.weights[order].split(counts), strict=True):
            request.weights = weights
    return requests, order


def _checked_ids(table: nn.Embedding | nn.EmbeddingBag, input: Tensor) -> Tensor:
    _check_integers("ids", input)
    if input.device.type != table.weight.device.type:
        raise ShardingError(f"its ids are on {input.device}. Move them to {table.weight.device}.")
    ids = input.reshape(-1).long()
    if len(ids):
        for extreme in map(int, ids.aminmax()):
            if not 0 <= extreme < table.num_embeddings:
                raise IdError(
                    f"id {extreme} is out of range. The table has {table.num_embeddings:,} rows, "
                    f"so ids run from 0 to {table.num_embeddings - 1}."
                )
    return ids


def _lengths(offsets: Tensor, count: int, include_last: bool) -> Tensor:
    _check_integers("offsets", offsets)
    if offsets.ndim != 1:
        raise ShardingError(f"its offsets must be 1-D, but have shape {tuple(offsets.shape)}.")
    bounds = offsets.long() if include_last else torch.cat([offsets.long(), offsets.new_tensor([count])])
    lengths = bounds.diff()
    if not len(bounds) or bounds[0] != 0 or bounds[-1] != count or (lengths < 0).any():
        end = "end at" if include_last else "never pass"
        shown = ", ".join(map(str, offsets[:12].tolist())) + (", ..." if len(offsets) > 12 else "")
        raise ShardingError(
            f"its offsets must start at 0, never fall, and {end} the number of ids, {count}. "
            f"They are [{shown}]."
        )
    return lengths


def _check_integers(what: str, value: object) -> None:
    if isinstance(value, Tensor) and (value.is_nested or hasattr(value, "device_mesh")):
        raise ShardingError(f"its {what} must be a plain tensor, not a nested or distributed one.")
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ShardingError(f"its {what} must be an int64 or int32 tensor, not {kind}.")


def _bag_of_each_id(lengths: Tensor, count: int) -> Tensor:
    return torch.repeat_interleave(lengths, output_size=count)
