"""The forward pass of a linear layer whose weight is split, on ranks that share one input."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.sharding.parallel.activations import edges, gathers
from parakit.sharding.parallel.activations.layouts import Cut, Peers
from parakit.sharding.parallel.activations.tensor import SplitTensor, layout_along
from parakit.sharding.parallel.context.rows import ContextRows, sequence_cut
from parakit.sharding.parallel.pieces import working_piece
from parakit.sharding.plan.layers import is_transposed, widths
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.rules import LayerRule
from parakit.sharding.plan.styles import AlongAxis, Colwise
from parakit.tensors.dtensor import full_tensor
from parakit.tensors.groups import process_group


class SplitLinear:
    """Called in place of the layer's forward.

    Compiled code is tied to each value that it reads here. Only errors read the name, so that all blocks of
    a model share one graph.
    """

    def __init__(self, module: nn.Module, rule: LayerRule, plan: PlanOptions) -> None:
        style = rule.style
        assert isinstance(style, AlongAxis)
        self._module: Any = module
        self._name, self._returns = rule.name, rule.returns
        self._batch = {axis for axis in plan.batch_axes if plan.mesh.axis_size(axis) > 1}
        group = process_group(plan.mesh, style.axis).group_name
        self._common = (group, is_transposed(module), plan.param_dtype)
        self._is_colwise, self._takes_share = isinstance(style, Colwise), rule.takes == "share"
        self._parts = style.parts if isinstance(style, Colwise) else None
        self._is_head = isinstance(style, Colwise) and style.keep_split
        self._sequence_dim = rule.sequence_dim
        self._width = widths(module)[0]
        if self._takes_share:
            self._share_width = Cut.chunks(Peers.named(group), 0, [self._width]).local_size(self._width)

    def forward(self, input: Tensor) -> Tensor:
        x, weight, bias = input, self._module.weight, self._module.bias
        if isinstance(x, DTensor):
            x = self._whole_input(x)
        is_share = self._takes_share and x.shape[-1:] == (self._share_width,)
        if not is_share and x.shape[-1:] != (self._width,):
            raise ShardingError(
                f"{self._name!r} takes {self._width} features, but its input has shape {tuple(x.shape)}."
            )
        if not self._is_colwise:
            return _rowwise(x, weight, bias, is_share, self._sequence_dim, *self._common)
        # The logits of one position are for sampling, which needs them all.
        is_decoding = self._is_head and not torch.is_grad_enabled() and x.ndim == 3 and x.shape[1] == 1
        return _colwise(
            x, weight, bias, "whole" if is_decoding else self._returns, self._parts, *self._common
        )

    @torch.compiler.disable
    def _whole_input(self, x: DTensor) -> Tensor:
        if x.requires_grad and not self._batch.isdisjoint(x.device_mesh.mesh_dim_names or ()):
            raise needs_own_rows(self._name)
        return full_tensor(x)


def needs_own_rows(name: str) -> ShardingError:
    """Every rank would run on all rows, and the sum over ranks would count them again and again."""
    return ShardingError(
        f"{name!r} needs this rank's own rows, not a DTensor. Use .to_local() or local_outputs."
    )


@torch.compiler.allow_in_graph
def _colwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    returns: str,
    parts: tuple[int, ...] | None,
    group: str,
    transposed: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    peers, outputs = Peers.named(group), weight.shape[transposed]
    rows = ContextRows.of(x)
    piece = working_piece(weight, rows.grad_scale, dtype)
    bias = None if bias is None else working_piece(bias, rows.grad_scale, dtype)
    y = F.linear(_input_of_all(x, rows, peers, weight.requires_grad), piece.T if transposed else piece, bias)
    return rows.wrap(y if peers.size == 1 else _as_returned(y, peers, outputs, returns, parts))


def _input_of_all(x: Tensor, rows: ContextRows, peers: Peers, is_saved: bool) -> Tensor:
    """The plain input that the ranks share. Layers with one input, such as q, k and v, gather it once."""
    if isinstance(x, SplitTensor) and (known := x.recall(peers)) is not None:
        return known
    local = rows.take(x, is_saved=is_saved)
    layout = layout_along(local, SplitTensor)
    if layout is not None and not layout.peers.splits_sequence:
        gathers.report("linear", x.shape, layout.peers)
    elif isinstance(x, SplitTensor) and layout is not None and layout.peers.name == peers.name:
        x.remember(peers, gathered := edges.gathered_for_all(local, peers))
        return gathered
    return edges.whole(local) if peers.size == 1 else edges.fan_out(edges.whole(local), peers)


def _as_returned(
    y: Tensor, peers: Peers, outputs: int, returns: str, parts: tuple[int, ...] | None
) -> Tensor:
    if returns == "share" and parts is None:
        return y
    split = edges.from_share(y, Cut.chunks(peers, y.ndim - 1, [outputs]), outputs)
    if returns == "whole" or parts is None:
        return edges.whole(split) if returns == "whole" else split
    cut = Cut.chunks(peers, y.ndim - 1, parts)
    y = edges.to_share(split, cut)
    return y if returns == "share" else edges.from_share(y, cut, outputs)


@torch.compiler.allow_in_graph
def _rowwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    is_share: bool,
    sequence_dim: int | None,
    group: str,
    transposed: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    peers, rows = Peers.named(group), ContextRows.of(x)
    piece, x = working_piece(weight, rows.grad_scale, dtype), rows.take(x, is_saved=weight.requires_grad)
    if peers.size == 1:
        x = edges.whole(x)
    elif not is_share:
        x = edges.to_share(x, Cut.chunks(peers, x.ndim - 1, x.shape[-1:]), is_saved=weight.requires_grad)
    y = F.linear(x, piece.T if transposed else piece)
    if peers.size > 1:
        y = edges.summed(y, peers, sequence_cut(Peers.named(group, "sequence"), y.shape[:-1], sequence_dim))
    y = rows.wrap(y)
    return y if bias is None else y + bias.to(y.dtype)
