"""Embedding tables split by rows or by columns, or kept whole on one rank."""

from __future__ import annotations

from typing import TypeGuard

from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.text import format_ranks
from parakit.sharding.parallel.embeddings.lookup import Lookup
from parakit.sharding.parallel.embeddings.share import Share, Table, spanned_axes
from parakit.sharding.plan.styles import Colwise, Style, Tablewise

_REFUSED_OPTIONS = {
    "sparse": "a DTensor cannot have a sparse gradient",
    "max_norm": "it rewrites rows during the forward pass",
    "scale_grad_by_freq": "it depends on how the batch is divided among the ranks",
}


def is_table(module: nn.Module) -> TypeGuard[Table]:
    """Whether this is an Embedding or an EmbeddingBag."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def table_layout(name: str, module: nn.Module, style: Style, mesh: Mesh) -> Layout:
    """The layout of a table's weight under a style, or a ShardingError that says why it cannot have it."""
    assert is_table(module)
    refusal = f"Cannot apply {style} to the table {name!r}"
    for option, reason in _REFUSED_OPTIONS.items():
        if (value := getattr(module, option)) is not None and value is not False:
            raise ShardingError(
                f"{refusal}: it has {option}={value}, and {reason}. Build it without {option}."
            )
    if type(module).forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
        raise ShardingError(
            f"{refusal}: {type(module).__name__} has its own forward, which sharding would replace. "
            "Move that code to a module that holds a plain table, or leave the table out of the plan."
        )
    if isinstance(style, Tablewise):
        if style.rank not in mesh:
            raise ShardingError(f"{refusal}: {mesh} has only {format_ranks(mesh.ranks)}. Name one of them.")
        return Layout(Mesh(rank=1).with_ranks([style.rank]))
    if isinstance(style, Colwise):
        if style.parts is not None:
            raise ShardingError(f"{refusal}: `parts` is for fused linear layers. Leave it out.")
        return Layout(mesh, None, style.axis)
    if getattr(module, "mode", None) == "max":
        raise ShardingError(
            f"{refusal}: mode='max' needs all of a bag's rows on one rank. Use Colwise or Tablewise."
        )
    return Layout(mesh, style.axis)


def shard_table(
    module: nn.Module, style: Style, mesh: Mesh, *, batch: tuple[str, ...], grad_scale: float, name: str = ""
) -> None:
    """Gives a table whose weight is already split the forward pass that goes with its style.

    Its gradient is `grad_scale` times the sum over those `batch` axes that the lookup spans.
    """
    assert is_table(module)
    module.forward = Lookup(Share(name, module, style, mesh, batch, grad_scale))  # type: ignore[method-assign]


def table_traffic(
    module: nn.Module, style: Style, mesh: Mesh, *, batch: tuple[str, ...], tokens: int
) -> list[tuple[tuple[str, ...], str, int]]:
    """(axes, collective, bytes) of one step on a rank that brings `tokens` ids, taking one id to a bag."""
    assert is_table(module)
    axes = spanned_axes(style, mesh)
    ranks = mesh.axis_size(axes)
    vectors = tokens * module.embedding_dim * module.weight.element_size()
    ids = lengths = 8 * tokens * (ranks if isinstance(style, Colwise) else 1)
    if isinstance(module, nn.Embedding):
        lengths = 0
    ids_travel = mesh.axis_size([axis for axis in axes if axis in batch]) > 1
    return [(axes, "all_to_all", ids + lengths + 2 * vectors if ids_travel else vectors)]
