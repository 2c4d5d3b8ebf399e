"""Embedding tables split by rows or by columns, or kept whole on one rank."""

from __future__ import annotations

from torch import nn

from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel.embeddings.lookup import Lookup
from parakit.sharding.parallel.embeddings.share import Share
from parakit.sharding.plan.layers import is_table
from parakit.sharding.plan.styles import Style


def shard_table(
    module: nn.Module, style: Style, mesh: Mesh, *, batch: tuple[str, ...], grad_scale: float, name: str = ""
) -> None:
    """Gives a table whose weight is already split the forward pass that goes with its style.

    Its gradient is `grad_scale` times the sum over those `batch` axes that the lookup spans.
    """
    assert is_table(module)
    module.forward = Lookup(Share(name, module, style, mesh, batch, grad_scale))  # type: ignore[method-assign]
