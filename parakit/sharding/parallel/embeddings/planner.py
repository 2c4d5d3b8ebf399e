"""Chooses a style for each embedding table, within a memory budget."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

import numpy as np
from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints, Mesh
from parakit.geometry.spec import TensorSpec
from parakit.geometry.text import format_bytes, format_count
from parakit.sharding.plan.layers import is_table
from parakit.sharding.plan.styles import Colwise, Rowwise, Style, Tablewise


@dataclass
class _Table:
    """One weight, the names of the tables that share it, and its bytes by rank under each way to split it."""

    names: list[str]
    nbytes: int
    splits: dict[Style, Ints]
    tied_to_a_layer: bool


def plan_tables(
    model: nn.Module, mesh: Mesh, budget: float, *, axis: str | None = None, copies: float = 1
) -> dict[str, Style]:
    """Styles for a model's embedding tables, for a ShardingPlan, such that no rank holds over `budget` bytes.

    A whole table needs the least communication, so only as many are split along `axis` as the budget
    demands, the largest first. The others are spread over the ranks. The budget counts each trainable
    weight `copies` times: 1 is the weights alone, 2 adds their gradients, and 4 adds Adam's moments.

    >>> sizes = {"users": 1000, "films": 100, "shops": 50}
    >>> with torch.device("meta"):
    ...     tables = torch.nn.ModuleDict({name: torch.nn.Embedding(n, 8) for name, n in sizes.items()})
    >>> pk.plan_tables(tables, pk.Mesh(dp=2), budget=20_000)
    {'users': Rowwise('dp'), 'films': Tablewise(0), 'shops': Tablewise(1)}
    """
    if not isinstance(model, nn.Module) or not isinstance(mesh, Mesh):
        raise ShardingError("plan_tables takes a model, a mesh and a budget, in this order.")
    for name, number, least in (("budget", budget, 0), ("copies", copies, 1)):
        if not isinstance(number, int | float | np.number) or not number >= least:
            raise ShardingError(f"`{name}` must be a number of at least {least}, not {number!r}.")
    if axis is None and len(mesh.axes) > 1:
        raise ShardingError(f"{mesh} has several axes. Say along which to split large tables, with axis=.")
    tables = _find_tables(model, mesh, mesh.axis_names[0] if axis is None else axis, copies)
    queue = sorted(tables, key=lambda table: (not table.tied_to_a_layer, -table.nbytes))

    loads = np.zeros(mesh.world_size, dtype=np.int64)
    split: dict[str, Style] = {}
    peaks = []
    for count in range(len(queue) + 1):
        rest = queue[count:]
        if not any(table.tied_to_a_layer for table in rest):
            whole, peak = _spread(rest, loads, mesh)
            if peak <= budget:
                styles = split | whole
                return {name: styles[name] for table in tables for name in table.names}
            peaks.append(peak)
        if rest:
            style, held = min(rest[0].splits.items(), key=lambda option: (loads + option[1]).max())
            split.update(dict.fromkeys(rest[0].names, style))
            loads += held
    total = sum(table.nbytes for table in tables)
    raise ShardingError(
        f"{format_count(len(tables), 'table')} of {format_bytes(total)} in all cannot be placed on {mesh} "
        f"within {format_bytes(budget)} a rank. The best plan found needs {min(peaks):,} bytes a rank. "
        "Raise the budget, or use more ranks or narrower tables."
    )


def _find_tables(model: nn.Module, mesh: Mesh, axis: str, copies: float) -> list[_Table]:
    in_layers = {id(p) for m in model.modules() if not is_table(m) for p in m.parameters(recurse=False)}
    tables: dict[int, _Table] = {}
    for name, module in model.named_modules():
        if not is_table(module):
            continue
        weight = module.weight
        factor = copies if weight.requires_grad else 1
        is_tied = id(weight) in in_layers
        # The order breaks ties. Split by rows, each bag is answered by every rank; by columns, only once.
        styles: list[Style] = [Rowwise(axis), Colwise(axis)]
        if is_tied:
            styles = styles[:1]  # The rows of a table are the outputs of the Colwise head that shares them.
        elif getattr(module, "mode", None) == "max":
            styles = styles[1:]
        elif isinstance(module, nn.EmbeddingBag) and module.embedding_dim >= 32 * mesh.axis_size(axis):
            styles.reverse()
        specs = {
            s: TensorSpec(weight.shape, weight.dtype, s.layouts(name, module, mesh)["weight"]) for s in styles
        }
        splits = {s: np.ceil(spec.bytes_per_rank() * factor).astype(np.int64) for s, spec in specs.items()}
        nbytes = int(np.ceil(specs[styles[0]].nbytes * factor))
        tables.setdefault(id(weight), _Table([], nbytes, splits, is_tied)).names.append(name)
    if not tables:
        raise ShardingError(f"This {type(model).__name__} has no nn.Embedding or nn.EmbeddingBag to plan.")
    return list(tables.values())


def _spread(tables: list[_Table], loads: Ints, mesh: Mesh) -> tuple[dict[str, Style], int]:
    """Each table in turn on the emptiest rank, and the bytes on the fullest one afterwards."""
    ranks = sorted((int(loads[rank]), rank) for rank in mesh.ranks)
    styles: dict[str, Style] = {}
    for table in tables:
        load, rank = ranks[0]
        heapq.heapreplace(ranks, (load + table.nbytes, rank))
        styles.update(dict.fromkeys(table.names, Tablewise(rank)))
    return styles, max(ranks)[0]
