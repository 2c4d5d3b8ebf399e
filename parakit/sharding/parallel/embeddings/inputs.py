"""Checks the arguments that tables are called with, and joins them into one batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, int32, int64, nn
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints
from parakit.sharding.parallel.embeddings.batch import Batch, run_of_each
from parakit.sharding.parallel.embeddings.share import Table


class IdError(ShardingError, IndexError):
    """An id that its table does not have."""


class Input(NamedTuple):
    """One table's flat ids, the shape of its result but for the last dim, and where its bags start."""

    ids: Ints
    shape: tuple[int, ...]
    starts: Ints | None = None
    weights: Tensor | None = None


def read_ids(table: nn.Embedding, input: Tensor) -> Input:
    """Reads the arguments of an Embedding."""
    ids = _integers("ids", input)
    return Input(ids.ravel(), ids.shape)


def read_bags(
    table: nn.EmbeddingBag,
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> Input:
    """Reads the arguments of an EmbeddingBag."""
    ids, weights = _integers("ids", input), per_sample_weights
    if ids.ndim == 2 and offsets is None:
        starts = np.arange(ids.shape[0]) * ids.shape[1]
    elif ids.ndim == 1 and offsets is not None:
        starts = _starts(table, _integers("offsets", offsets), len(ids))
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
    return Input(ids.ravel(), starts.shape, starts, weights)


def join(tables: Sequence[Table], inputs: Sequence[Input]) -> Batch:
    """The inputs of tables that are all pooled or all not, without the padding in their bags.

    It is a copy, so that the caller may reuse its tensors before the backward pass. An error speaks of the
    first table: to find the one at fault, join each alone.
    """
    ids = np.concatenate([given.ids for given in inputs], dtype=np.int64)
    counts = np.array([len(given.ids) for given in inputs])
    firsts, rows = counts.cumsum() - counts, np.array([table.num_embeddings for table in tables], np.uint64)
    # Without their sign, negative ids are the largest.
    if (np.maximum.reduceat(ids.view(np.uint64), firsts[counts > 0]) >= rows[counts > 0]).any():
        raise IdError(
            f"id {ids.min() if ids.min() < 0 else ids.max()} is out of range. The table has {rows[0]:,} "
            f"rows, so ids run from 0 to {int(rows[0]) - 1}."
        )
    starts = [given.starts for given in inputs if given.starts is not None]
    if not starts:
        return Batch(ids, np.arange(len(ids)), None, counts, counts)

    outputs = np.array(list(map(len, starts)))
    bounds = np.concatenate([*starts, [len(ids)]], dtype=np.int64)
    bounds[:-1] += firsts.repeat(outputs)
    lengths = bounds[1:] - bounds[:-1]
    if lengths.min(initial=0) < 0 or bounds.min() < 0:
        raise _bad_offsets(tables[0], bounds if tables[0].include_last_offset else bounds[:-1], len(ids))
    padding = [-1 if table.padding_idx is None else table.padding_idx for table in tables]
    if max(padding) < 0:
        return Batch(ids, np.arange(len(ids)), lengths, counts, outputs)
    places = np.flatnonzero(ids != np.repeat(padding, counts))
    lengths = np.bincount(run_of_each(lengths)[places], minlength=len(lengths))
    counts = np.diff(places.searchsorted(firsts), append=len(places))
    return Batch(ids[places], places, lengths, counts, outputs)


def _starts(table: nn.EmbeddingBag, offsets: Ints, count: int) -> Ints:
    if offsets.ndim != 1:
        raise ShardingError(f"its offsets must be 1-D, but have shape {offsets.shape}.")
    starts = offsets[:-1] if table.include_last_offset else offsets
    ends_right = not table.include_last_offset or (len(offsets) > 0 and offsets[-1] == count)
    if not ends_right or (starts[0] if len(starts) else count) != 0:
        raise _bad_offsets(table, offsets, count)
    return starts


def _bad_offsets(table: Table, offsets: Ints, count: int) -> ShardingError:
    end = "end at" if table.include_last_offset else "never pass"
    shown = ", ".join(map(str, offsets[:12])) + (", ..." if len(offsets) > 12 else "")
    return ShardingError(
        f"its offsets must start at 0, never fall, and {end} the number of ids, {count}. They are [{shown}]."
    )


def _integers(what: str, value: object) -> Ints:
    if not isinstance(value, Tensor) or value.dtype not in (int64, int32):
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ShardingError(f"its {what} must be an int64 or int32 tensor, not {kind}.")
    if value.is_nested or isinstance(value, DTensor):
        raise ShardingError(f"its {what} must be a plain tensor, not a nested or distributed one.")
    return (value if value.is_cpu else value.cpu()).numpy()
