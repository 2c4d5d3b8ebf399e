"""The lookup of an embedding whose rows or whose ids are split, on ranks that share one input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.activations.layouts import Cut, Peers
from parakit.sharding.parallel.activations.rules.losses import ELSEWHERE, check_range, local_positions
from parakit.sharding.parallel.activations.tensor import in_layout
from parakit.sharding.parallel.collectives import chunk_sizes
from parakit.sharding.parallel.context.rows import ContextRows, Groups, sequence_cut
from parakit.sharding.parallel.pieces import working_piece
from parakit.sharding.plan.options import PlanOptions
from parakit.tensors.groups import process_group


def split_vocabulary(table: nn.Module, axis: str, plan: PlanOptions, sequence_dim: int | None) -> None:
    """Each rank looks up its own rows of the table, for its own positions if the sequence is split."""
    group, dtype, groups = process_group(plan.mesh, axis).group_name, plan.param_dtype, tuple(Groups.of(plan))

    def forward(self: Any, input: Tensor) -> Tensor:
        return _look_up(input, self.weight, self.padding_idx, group, dtype, sequence_dim, *groups)

    _replace_lookup(table, forward)


def split_ids(table: nn.Module, plan: PlanOptions, sequence_dim: int) -> None:
    """Each rank of the context axis looks up its own positions in a whole table."""
    groups = tuple(Groups.of(plan))

    def forward(self: Any, input: Tensor) -> Tensor:
        return nn.Embedding.forward(self, _own_ids(input, self.num_embeddings, sequence_dim, *groups))

    _replace_lookup(table, forward)


def _replace_lookup(table: nn.Module, forward: Callable[[Any, Tensor], Tensor]) -> None:
    """Puts the lookup beneath the table's class, so that a subclass's `super().forward` reaches it."""
    kind = type(table)
    if kind.forward is nn.Embedding.forward:
        table.forward = forward.__get__(table)
    else:
        beneath = type("SplitEmbedding", (nn.Embedding,), {"forward": forward})
        table.__class__ = type(kind.__name__, (kind, beneath), {"__module__": kind.__module__})


def _ids_cut(ids: Tensor, count: int, dim: int | None, groups: Groups) -> Cut | None:
    cut = sequence_cut(groups.peers("context"), ids.shape, dim) if ids.numel() else None
    if cut is not None:
        check_range(ids, count)
    return cut


@torch.compiler.allow_in_graph
def _own_ids(ids: Tensor, count: int, dim: int, *names: str | None) -> Tensor:
    ids = edges.whole(ids)
    cut = _ids_cut(ids, count, dim, Groups(*names))
    return ids if cut is None else in_layout(ids, cut)


@torch.compiler.allow_in_graph
def _look_up(
    ids: Tensor,
    weight: Tensor,
    padding: int | None,
    group: str,
    dtype: torch.dtype | None,
    dim: int | None,
    *names: str | None,
) -> Tensor:
    """Each rank finds its own rows and leaves zeros for the others. One collective joins them."""
    peers, count, groups, ids = Peers.named(group), weight.shape[0], Groups(*names), edges.whole(ids)
    positions = ContextRows()
    if (cut := _ids_cut(ids, count, dim, groups)) is not None:
        positions, ids = ContextRows(cut, ids.shape[cut.dim]), cut.take(ids)
    piece = working_piece(weight, positions.grad_scale, None)
    own = local_positions(Cut.chunks(peers, 0, [count]), count, ids)
    if padding is not None:
        padding -= sum(chunk_sizes(count, peers.size)[: peers.index])
        padding = padding if 0 <= padding < len(piece) else None
    rows = F.embedding(own.clamp(min=0), piece, padding).masked_fill((own == ELSEWHERE).unsqueeze(-1), 0)
    into = sequence_cut(groups.peers("sequence"), ids.shape, dim) if groups.sequence == group else None
    return positions.wrap(edges.summed(rows.to(dtype or rows.dtype), peers, into))
