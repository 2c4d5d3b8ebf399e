"""A rank's ids in one checked form, and their division among the ranks that hold a table's rows.

This is done on the host and in NumPy: the sizes of the messages are needed there, and a model with many
tables would otherwise spend its time starting small torch operations.
"""

from __future__ import annotations

import itertools
import zlib

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints

NOTHING: Ints = np.empty(0, np.int64)


class IdError(ShardingError, IndexError):
    """An id that its table does not have."""


class Batch:
    """Flat ids and where each stood in the input; for bags, how many are in each.

    It asks for `outputs` vectors. If they are only some of the input's, `targets` says which.
    """

    __slots__ = ("ids", "lengths", "outputs", "places", "targets")

    def __init__(self, ids: Ints, places: Ints, lengths: Ints | None = None, targets: Ints = NOTHING) -> None:
        self.ids, self.places, self.lengths, self.targets = ids, places, lengths, targets
        self.outputs = len(ids if lengths is None else lengths)

    def digest(self) -> int:
        """A checksum of the ids and their bags."""
        return zlib.crc32(self.ids.tobytes() + (b"" if self.lengths is None else self.lengths.tobytes()))


def read_ids(table: nn.Embedding, input: Tensor) -> tuple[Batch, tuple[int, ...], None]:
    """Checks the arguments of an Embedding. Returns the batch, the shape of its ids, and no weights."""
    ids = _checked_ids(table, input)
    return Batch(ids.ravel(), np.arange(ids.size)), ids.shape, None


def read_bags(
    table: nn.EmbeddingBag,
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> tuple[Batch, tuple[int, ...], Tensor | None]:
    """Checks the arguments of an EmbeddingBag. Returns the batch without padding, its shape, and weights."""
    ids, weights = _checked_ids(table, input), per_sample_weights
    if ids.ndim == 2 and offsets is None:
        lengths = np.full(ids.shape[0], ids.shape[1])
    elif ids.ndim == 1 and offsets is not None:
        lengths = _lengths(_integers("offsets", offsets), len(ids), table.include_last_offset)
    else:
        raise ShardingError(
            f"it got {ids.ndim}-D ids {'without' if offsets is None else 'with'} offsets. "
            "Pass 1-D ids with offsets, or 2-D ids without."
        )
    if weights is not None:
        if table.mode != "sum":
            raise ShardingError(f"per_sample_weights need mode='sum', but its mode is {table.mode!r}.")
        if weights.shape != ids.shape or weights.dtype != table.weight.dtype:
            raise ShardingError(
                f"per_sample_weights need the ids' shape {ids.shape} and the table's {table.weight.dtype}, "
                f"but have {tuple(weights.shape)} and {weights.dtype}."
            )
        weights = weights.reshape(-1).to(table.weight.device)
    ids = ids.ravel()
    if table.padding_idx is None:
        return Batch(ids, np.arange(len(ids)), lengths), lengths.shape, weights
    places = np.flatnonzero(ids != table.padding_idx)
    lengths = np.bincount(bag_of_each_id(lengths)[places], minlength=len(lengths))
    return Batch(ids[places], places, lengths), lengths.shape, weights


def by_owner(batch: Batch, rows: int, owners: int) -> list[Batch]:
    """What to ask of each owner of `rows` consecutive rows. Its ids count from that owner's first row.

    An owner hears only of the bags in which it has a row, so traffic does not grow with the ranks.
    """
    owner = batch.ids // rows
    order = owner.astype(np.min_scalar_type(owners)).argsort(kind="stable")  # Narrow keys get a radix sort.
    ids, places = (batch.ids - owner * rows)[order], batch.places[order]
    ends = np.concatenate([[0], np.bincount(owner, minlength=owners).cumsum()])
    parts = _slices(ends)
    if batch.lengths is None:
        return [Batch(ids[part], places[part], None, places[part]) for part in parts]
    bags = bag_of_each_id(batch.lengths)[order]
    is_first = np.empty(len(bags) + 1, bool)
    is_first[1:-1], is_first[ends] = bags[1:] != bags[:-1], True
    firsts = is_first.nonzero()[0]
    lengths, targets = firsts[1:] - firsts[:-1], bags[firsts[:-1]]
    pairs = zip(parts, _slices(firsts.searchsorted(ends)), strict=True)
    return [Batch(ids[part], places[part], lengths[runs], targets[runs]) for part, runs in pairs]


def _slices(ends: Ints) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(ends.tolist())))


def bag_of_each_id(lengths: Ints) -> Ints:
    """For the ids in bags of these lengths, the number of each one's bag."""
    return np.arange(len(lengths)).repeat(lengths)


def _checked_ids(table: nn.Embedding | nn.EmbeddingBag, input: Tensor) -> Ints:
    ids, rows = _integers("ids", input), table.num_embeddings
    if ids.size and ids.view(np.uint64).max() >= rows:  # Without their sign, negative ids are the largest.
        raise IdError(
            f"id {ids.min() if ids.min() < 0 else ids.max()} is out of range. The table has {rows:,} rows, "
            f"so ids run from 0 to {rows - 1}."
        )
    return ids


def _lengths(offsets: Ints, count: int, include_last: bool) -> Ints:
    if offsets.ndim != 1:
        raise ShardingError(f"its offsets must be 1-D, but have shape {offsets.shape}.")
    bounds = offsets if include_last else np.concatenate([offsets, [count]])
    lengths = bounds[1:] - bounds[:-1]
    if not len(bounds) or bounds[0] != 0 or bounds[-1] != count or lengths.min(initial=0) < 0:
        end = "end at" if include_last else "never pass"
        shown = ", ".join(map(str, offsets[:12])) + (", ..." if len(offsets) > 12 else "")
        raise ShardingError(
            f"its offsets must start at 0, never fall, and {end} the number of ids, {count}. "
            f"They are [{shown}]."
        )
    return lengths


def _integers(what: str, value: object) -> Ints:
    """A copy, so that the caller may reuse the tensor before the backward pass."""
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ShardingError(f"its {what} must be an int64 or int32 tensor, not {kind}.")
    if value.is_nested or isinstance(value, DTensor):
        raise ShardingError(f"its {what} must be a plain tensor, not a nested or distributed one.")
    return value.cpu().numpy().astype(np.int64, order="C")
