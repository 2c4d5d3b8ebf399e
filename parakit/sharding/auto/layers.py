"""Finds the layers that tensor parallelism splits together, from their sizes and their places in a model.

A wrong guess costs a gather and never a wrong number, since split activations carry their layout.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from parakit.sharding.plan.layers import is_linear, widths
from parakit.sharding.plan.styles import Colwise, Rowwise

# The styles of layers that are split together or not at all, by name.
Group = dict[str, Colwise | Rowwise]

# Attention's four layers can have one shape, so only their names tell them apart.
_ATTENTION_INPUT = re.compile(r"(^|_)(w?[qkv]|w?q?kv|query|key|value)(_|$)", re.IGNORECASE)
_ATTENTION_OUTPUT = re.compile(r"(^|_)(w?o|out|output)(_|$)", re.IGNORECASE)


class _Linear(NamedTuple):
    name: str
    inputs: int
    outputs: int

    def is_called(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(self.name.rpartition(".")[2]))


def base_layer(module: nn.Module) -> nn.Module:
    """The layer within an adapter such as peft's LoRA, or else the module itself."""
    inner = dict(module.named_children()).get("base_layer")
    return module if inner is None else base_layer(inner)


def splittable_layers(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The linear layers and tables. An adapter stands for all that is within it."""
    layers: dict[str, nn.Module] = {}
    for name, module in modules.items():
        layer = base_layer(module)
        if (is_linear(layer) or isinstance(layer, nn.Embedding)) and layers.keys().isdisjoint(parents(name)):
            layers[name] = layer
    return layers


def parents(name: str) -> Iterator[str]:
    """The names of the modules that hold this one, from the nearest to the model itself."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def vocabularies(layers: Mapping[str, nn.Module], axis: str) -> list[Group]:
    """The largest table with the layers that are tied to it, and the head that predicts its rows."""
    tables = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Embedding)}
    if not tables:
        return []
    rows = max(table.num_embeddings for table in tables.values())
    largest = [name for name, table in tables.items() if table.num_embeddings == rows]
    heads = [name for name, layer in layers.items() if is_linear(layer) and widths(layer)[1] == rows]
    tied = {id(layers[name].weight) for name in largest}
    # Of the untied layers that have as many outputs, one in a numbered block does so by chance.
    heads = [n for n in heads if id(layers[n].weight) in tied or not re.search(r"(^|\.)\d+\.", n)]
    groups: dict[int, Group] = {}
    for name in (*heads, *largest):  # A head that keeps its logits split lets more kinds of table be split.
        style = Rowwise(axis) if name in tables else Colwise(axis, keep_split=True)
        groups.setdefault(id(layers[name].weight), {})[name] = style
    return list(groups.values())


def pairs(layers: Mapping[str, nn.Module], blocks: Collection[str], axis: str) -> list[Group]:
    """Each Rowwise layer with the Colwise ones that feed it, found in the smallest module that has both."""
    within: dict[str, list[_Linear]] = {}
    for name, layer in layers.items():
        if is_linear(layer):
            for parent in parents(name):
                within.setdefault(parent, []).append(_Linear(name, *widths(layer)))
                if parent in blocks:
                    break
    groups: list[Group] = []
    taken: set[str] = set()
    for holder in sorted(within, key=lambda name: -len(list(parents(name)))):
        free = [linear for linear in within[holder] if linear.name not in taken]
        while found := _block_pair(free) or _chained_pair(free, holder):
            columns, row = found
            groups.append({**{column.name: Colwise(axis) for column in columns}, row.name: Rowwise(axis)})
            taken.update(groups[-1])
            free = [linear for linear in free if linear.name not in taken]
    return groups


def is_fused(column: nn.Module, row: nn.Module) -> bool:
    """Whether a layer has room for several of the next one's inputs: gate and up, or query, key and value."""
    return is_linear(column) and is_linear(row) and widths(column)[1] > widths(row)[0]


def _block_pair(free: list[_Linear]) -> tuple[list[_Linear], _Linear] | None:
    """Attention or an MLP: layers that read one input, and one that returns to that input's width."""
    for place, row in enumerate(free):
        if row.is_called(_ATTENTION_INPUT):
            continue
        before = [linear for linear in free[:place] if _feeds(linear, row)]
        after = free[place + 1 :]
        is_square = row.inputs == row.outputs
        if not before and is_square:  # Attention may list its output first.
            before = [later for later in after if later.is_called(_ATTENTION_INPUT) and _feeds(later, row)]
            after = []
        if not any(column.inputs == row.outputs for column in before):
            continue
        is_placed = row.is_called(_ATTENTION_OUTPUT) or row.name.rpartition(".")[2].isdigit()
        if is_square and not is_placed and any(_is_like(later, row) for later in after):
            continue  # The last of several square layers is the output.
        # A gated MLP may list its layers as gate, down, up.
        if not is_square and len(after) == 1 and _is_like(after[0], before[0]):
            before += after
        return before, row
    return None


def _feeds(column: _Linear, row: _Linear) -> bool:
    if column.is_called(_ATTENTION_INPUT):  # Keys and values may have fewer heads, or another input.
        return column.outputs >= row.inputs or row.inputs % column.outputs == 0
    extra = column.outputs - row.inputs
    is_qkv = extra > 0 and extra % 2 == 0 and row.inputs % (extra // 2) == 0
    return column.inputs == row.outputs and (extra == 0 or is_qkv)


def _chained_pair(free: list[_Linear], holder: str) -> tuple[list[_Linear], _Linear] | None:
    """Two of a module's own layers, of which the second takes what the first returns."""
    own = [one for one in free if next(parents(one.name)) == holder and not one.is_called(_ATTENTION_INPUT)]
    for column, row in itertools.pairwise(own):
        if column.outputs == row.inputs and not _is_like(column, row):
            return [column], row
    return None


def _is_like(one: _Linear, other: _Linear) -> bool:
    return (one.inputs, one.outputs) == (other.inputs, other.outputs)
