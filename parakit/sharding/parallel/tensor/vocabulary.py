"""The lookup of an embedding that is split by rows, on ranks that share one input."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.activations.layouts import Cut, Peers
from parakit.sharding.parallel.activations.rules.losses import ELSEWHERE, local_positions
from parakit.sharding.parallel.collectives import chunk_sizes
from parakit.sharding.parallel.pieces import working_piece
from parakit.sharding.plan.options import PlanOptions
from parakit.tensors.groups import process_group


def split_vocabulary(table: nn.Module, axis: str, plan: PlanOptions) -> None:
    """Puts the split lookup beneath the table's class, so that a subclass's `super().forward` reaches it."""
    group, dtype = process_group(plan.mesh, axis).group_name, plan.param_dtype

    def forward(self: Any, input: Tensor) -> Tensor:
        return _look_up(input, self.weight, self.padding_idx, group, dtype)

    kind = type(table)
    if kind.forward is nn.Embedding.forward:
        table.forward = forward.__get__(table)
    else:
        beneath = type("SplitEmbedding", (nn.Embedding,), {"forward": forward})
        table.__class__ = type(kind.__name__, (kind, beneath), {"__module__": kind.__module__})


@torch.compiler.allow_in_graph
def _look_up(
    ids: Tensor, weight: Tensor, padding: int | None, group: str, dtype: torch.dtype | None
) -> Tensor:
    """Each rank finds its own rows and leaves zeros for the others. One all-reduce joins them."""
    peers, count, piece = Peers.named(group), weight.shape[0], working_piece(weight, 1, None)
    own = local_positions(Cut.chunks(peers, 0, [count]), count, edges.whole(ids))
    if padding is not None:
        padding -= sum(chunk_sizes(count, peers.size)[: peers.index])
        padding = padding if 0 <= padding < len(piece) else None
    rows = F.embedding(own.clamp(min=0), piece, padding).masked_fill((own == ELSEWHERE).unsqueeze(-1), 0)
    return edges.summed(rows.to(dtype or rows.dtype), peers)
