"""Finds where a model's activations are split along the sequence.

This decides only what is split. A split activation acts as the whole, so any choice gives the right results.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import nn

from parakit.sharding.plan.layers import is_linear
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.styles import Expertwise, Rowwise, Style, Vocabulary
from parakit.sharding.plan.units import has_forward


def splitting_axes(plan: PlanOptions) -> tuple[str | None, str | None]:
    """The plan's `context` and `sequence`, or None for one that has a single rank."""
    context, sequence = (
        axis if axis is not None and plan.mesh.axis_size(axis) > 1 else None
        for axis in (plan.context, plan.sequence)
    )
    return context, sequence


def sequence_dims(
    model: nn.Module, plan: PlanOptions, names: Mapping[nn.Module, str], styles: Mapping[nn.Module, Style]
) -> dict[nn.Module, int]:
    """The blocks, tables and Rowwise layers that split the sequence, each with the dim of its positions."""
    context, sequence = splitting_axes(plan)
    if context is None and sequence is None:
        return {}
    found = list(_blocks_and_tables(model, names, styles))
    blocks = [module for module in found if not isinstance(module, nn.Embedding)]
    tables = [
        table
        for table in found
        if isinstance(table, nn.Embedding)
        and (isinstance(styles.get(table), Vocabulary) or (context and _is_ordinary(table, styles)))
    ]
    rows = [m for m, s in styles.items() if type(s) is Rowwise and s.axis == sequence and is_linear(m)]
    experts = {inner for m, s in styles.items() if isinstance(s, Expertwise) for inner in m.modules()}
    rows = [row for row in rows if row not in experts]
    if not blocks and has_forward(model) and model not in styles:
        blocks = [model]
    is_first = any(isinstance(m, nn.MultiheadAttention) and not m.batch_first for m in names)
    return dict.fromkeys((*blocks, *tables, *rows), 0 if is_first else 1)


def _is_ordinary(table: nn.Embedding, styles: Mapping[nn.Module, Style]) -> bool:
    has_options = table.sparse or table.scale_grad_by_freq or table.max_norm is not None
    return table not in styles and not has_options and "forward" not in vars(table)


def _blocks_and_tables(
    module: nn.Module, names: Mapping[nn.Module, str], styles: Mapping[nn.Module, Style]
) -> Iterator[nn.Module]:
    """The outermost members of lists that have layers of their own, and the tables outside those."""
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and has_forward(child)
        if isinstance(child, nn.Embedding):
            yield child
        elif child in styles or "expert" in names[child].rpartition(".")[2].lower():
            continue  # An expert gets tokens that are no sequence, and that differ between the ranks.
        elif is_listed and next(child.children(), None) is not None and not _has_own_table(child):
            yield child
        else:
            yield from _blocks_and_tables(child, names, styles)


def _has_own_table(module: nn.Module) -> bool:
    """Such a member of a list is the model's start, or a model itself, rather than a block."""
    return any(isinstance(child, nn.Embedding) for child in module.children())
