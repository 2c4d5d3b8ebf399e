"""The forward pass of a linear layer whose weight is split."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.sharding.parallel.collectives import Axis, chunk_sizes
from parakit.sharding.parallel.pieces import working_piece
from parakit.sharding.parallel.tensor.pair import Pair, Rows, count_rows
from parakit.sharding.plan.layers import is_transposed, widths
from parakit.sharding.plan.styles import Colwise, Rowwise
from parakit.tensors.dtensor import full_tensor


@dataclass(eq=False)
class SplitLinear:
    """On its own it takes and returns whole activations. In a `pair`, those between the two stay split.

    With `own_rows`, each rank brings different rows, and gets those back.
    """

    name: str
    module: Any  # An nn.Linear or a Conv1D.
    style: Colwise | Rowwise
    axis: Axis
    batch: tuple[str, ...]
    grad_scales: dict[str, float]  # By the name of the parameter.
    dtype: torch.dtype | None
    output_layout: Layout | None = None
    pair: Pair | None = None
    parts: tuple[int, ...] | None = None
    stand_in: Callable[[SplitLinear, Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        self.own_rows = self.style.axis in self.batch
        self.inputs, self.outputs = widths(self.module)
        self.is_colwise = isinstance(self.style, Colwise)
        self.sizes = chunk_sizes(self.outputs if self.is_colwise else self.inputs, self.axis.size)
        self._is_transposed = is_transposed(self.module)

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        if self.stand_in is not None:
            return self.stand_in(self, input)
        if isinstance(input, DTensor):
            # Every rank would run on all rows, and the sum over ranks would count them again and again.
            spans_batch = not set(self.batch).isdisjoint(input.device_mesh.mesh_dim_names or ())
            if self.own_rows or (spans_batch and input.requires_grad):
                raise ShardingError(
                    f"{self.name!r} needs this rank's own rows, not a DTensor. Use .to_local() or "
                    "local_outputs."
                )
            input = full_tensor(input)
        pair = self.pair if self.pair is not None and self.pair.applies else None
        return self._colwise(input, pair) if self.is_colwise else self._rowwise(input, pair)

    def share_of(self, whole: Tensor) -> Tensor:
        """What this rank has of the whole activations, within a pair."""
        shares = _shares(self.parts or (sum(self.sizes),), self.axis.size, self.axis.index)
        return torch.cat([whole[..., share.start : share.stop] for share in shares], -1)

    def keeps_columns(self, ndim: int) -> bool:
        """Whether the plan wants the output split just as this layer computes it."""
        dims = self.output_layout.dims if self.output_layout else ()
        return self.is_colwise and not self.own_rows and len(dims) == ndim and dims[-1] == (self.style.axis,)

    def _colwise(self, x: Tensor, pair: Pair | None) -> Tensor:
        weight = self._piece("weight")
        bias = None if self.module.bias is None else self._piece("bias")
        spread, rows = self._spread(x, False) if pair is None else pair.spread(self, x, self._spread)
        y = F.linear(spread, weight.T if self._is_transposed else weight, bias)
        if pair is not None:
            return pair.enter(self, self._regroup(y), (spread, weight, bias))
        if rows is not None:
            return self.axis.exchange(y, 0, rows.counts, 1, self.sizes).view(*rows.shape, self.outputs)
        return y if self.keeps_columns(y.ndim) else self.axis.join(y, -1, self.sizes)

    def _rowwise(self, x: Tensor, pair: Pair | None) -> Tensor:
        if pair is not None:
            self._check_width(x, self.sizes[self.axis.index])
            rows = pair.leave(x)
        elif self.own_rows:
            x, rows = count_rows(self.name, x, self.inputs, self.axis, False)
            x = self.axis.exchange(x, 1, self.sizes, 0, rows.counts)
        else:
            self._check_width(x, self.inputs)
            x, rows = self.axis.split(x, -1, self.sizes), None
        weight = self._piece("weight")
        y = F.linear(x, weight.T if self._is_transposed else weight)
        if rows is None:
            y = self.axis.sum(y)
        else:
            y = self.axis.sum_scatter(y, 0, rows.counts).view(*rows.shape, self.outputs)
        return y if self.module.bias is None else y + self.module.bias.to(y.dtype)

    def _spread(self, x: Tensor, is_paired: bool = True) -> tuple[Tensor, Rows | None]:
        if not self.own_rows:
            self._check_width(x, self.inputs)
            return self.axis.fan_out(x), None
        x, rows = count_rows(self.name, x, self.inputs, self.axis, is_paired)
        return self.axis.gather(x, 0, rows.counts), rows

    def _regroup(self, y: Tensor) -> Tensor:
        """From one run of a fused layer's columns, as the weight is stored, to a share of each part."""
        if self.parts is None:
            return y
        runs, sent, received = _regrouping(self.parts, self.axis.size, self.axis.index)
        by_receiver = torch.cat([y[..., run] for run in runs if run.start < run.stop] or [y], -1)
        return self.axis.exchange(by_receiver, -1, sent, -1, received)

    def _piece(self, name: str) -> Tensor:
        return working_piece(getattr(self.module, name), self.grad_scales[name], self.dtype)

    def _check_width(self, x: Tensor, width: int) -> None:
        if x.shape[-1:] != (width,):
            raise ShardingError(
                f"{self.name!r} takes {width} features on this rank, but its input has shape "
                f"{tuple(x.shape)}."
            )


def _shares(parts: tuple[int, ...], size: int, index: int) -> list[range]:
    """The columns that one rank gets of each part."""
    shares, start = [], 0
    for part in parts:
        sizes = chunk_sizes(part, size)
        shares.append(range(start + sum(sizes[:index]), start + sum(sizes[: index + 1])))
        start += part
    return shares


@lru_cache(maxsize=64)
def _regrouping(parts: tuple[int, ...], size: int, index: int) -> tuple[list[slice], list[int], list[int]]:
    """The runs of this rank's columns in the order of their receivers, and the counts sent and received."""

    def runs(sender: int, receiver: int) -> list[range]:
        (stored,) = _shares((sum(parts),), size, sender)
        return [
            range(len(stored))[max(share.start - stored.start, 0) : max(share.stop - stored.start, 0)]
            for share in _shares(parts, size, receiver)
        ]

    outgoing = [runs(index, receiver) for receiver in range(size)]
    return (
        [slice(run.start, run.stop) for sent in outgoing for run in sent],
        [sum(map(len, sent)) for sent in outgoing],
        [sum(map(len, runs(sender, index))) for sender in range(size)],
    )
