"""Finds the modules in which Colwise layers feed Rowwise ones, and checks their attention heads."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import nn

from parakit.errors import ShardingError
from parakit.sharding.plan.layers import is_linear, widths
from parakit.sharding.plan.styles import Colwise, Rowwise, Style
from parakit.sharding.plan.units import Path, has_forward, module_paths

if TYPE_CHECKING:
    from parakit.sharding.plan.sharding_plan import ShardingPlan

QUERY_HEADS = re.compile(r"(n|num)_?(attention_|attn_|query_|q_)?heads?|heads")
KEY_HEADS = re.compile(r"(n|num)_?(kv|key_value)_heads?|kv_heads|n_heads?_kv")
HEAD_WIDTH = re.compile(r"(attention_)?head_(dim|size)|d_head|dim_head")


@dataclass(eq=False)
class Block:
    """A module, and its Colwise and Rowwise layers along one axis that no module within it has paired."""

    module: nn.Module
    axis: str
    layers: list[nn.Module]
    # Each Rowwise layer with the Colwise ones that feed it, as far as names and sizes can tell.
    pairs: dict[nn.Module, list[nn.Module]] = field(default_factory=dict)


def find_blocks(
    model: nn.Module,
    plan: ShardingPlan,
    names: dict[nn.Module, str],
    styles: dict[nn.Module, Style],
    resharded: Collection[nn.Module],
) -> list[Block]:
    """The blocks of a model, innermost first."""
    paths: dict[nn.Module, list[Path]] = {}
    for path in module_paths(model):
        paths.setdefault(path[-1], []).append(path)
    below: dict[tuple[nn.Module, str], list[nn.Module]] = {}
    for layer, style in styles.items():
        wants_whole = isinstance(style, Colwise) and (style.gather or layer in resharded)
        has_one_parent = len({path[-2:] for path in paths[layer]}) == 1
        if is_linear(layer) and isinstance(style, Colwise | Rowwise) and has_one_parent and not wants_whole:
            for ancestor in filter(has_forward, paths[layer][0][:-1]):
                below.setdefault((ancestor, style.axis), []).append(layer)

    blocks, taken = [], set()
    for module, axis in sorted(below, key=lambda key: -len(paths[key[0]][0])):
        layers = [layer for layer in below[module, axis] if layer not in taken]
        if len({type(styles[layer]) for layer in layers}) < 2 or plan.mesh.axis_size(axis) == 1:
            continue
        taken.update(layers)
        block = Block(module, axis, layers, _likely_pairs(layers, styles))
        attention = [heads for row in block.pairs if (heads := _heads(block, row, paths))]
        if attention and axis in plan.batch_axes:
            continue  # Attention mixes the rows of one batch, so each rank attends over its own.
        for heads in attention:
            _check_heads(names[module], heads, axis, plan.mesh.axis_size(axis))
        blocks.append(block)
    return blocks


def likely_parts(column: nn.Module, row: nn.Module) -> list[tuple[int, ...]]:
    """The usual ways in which a fused layer's output is cut: gate and up, or query, key and value."""
    outputs, width = widths(column)[1], widths(row)[0]
    gated = [(width, width)] if outputs == 2 * width else []
    half, odd = divmod(outputs - width, 2)
    return gated + ([(width, half, half)] if half > 0 and not odd and width % half == 0 else [])


def mentions_heads(module: nn.Module) -> bool:
    """Whether a module keeps a number of attention heads, or their width."""
    return bool(_count(module, QUERY_HEADS) or _count(module, HEAD_WIDTH))


def _likely_pairs(
    layers: list[nn.Module], styles: dict[nn.Module, Style]
) -> dict[nn.Module, list[nn.Module]]:
    pairs: dict[nn.Module, list[nn.Module]] = {}
    waiting: list[nn.Module] = []
    for layer in layers:
        if isinstance(styles[layer], Rowwise):
            pairs[layer], waiting = waiting, []
        else:
            waiting.append(layer)
    last = list(pairs)[-1]
    pairs[last] += [layer for layer in waiting if widths(layer)[1] == widths(last)[0]]
    return {row: columns for row, columns in pairs.items() if columns}


def _heads(block: Block, row: nn.Module, paths: dict[nn.Module, list[Path]]) -> dict[str, int]:
    """The numbers of heads between a Rowwise layer and those that feed it: none unless it is attention."""
    columns = block.pairs[row]
    holder = paths[columns[0]][0][-2]
    heads, key_heads, head_width = (_count(holder, name) for name in (QUERY_HEADS, KEY_HEADS, HEAD_WIDTH))
    width, outputs = widths(row)
    if heads and head_width:
        is_attention = width == heads * head_width
    else:
        is_attention = width == outputs or ("att" in type(holder).__name__.lower() and len(block.pairs) == 1)
    if not is_attention or not (heads or head_width) or width % (heads or head_width):
        return {}
    heads, head_width = heads or width // head_width, head_width or width // heads
    narrowest = min(widths(column)[1] for column in columns)
    if len(columns) > 2 and narrowest % head_width == 0:
        key_heads = narrowest // head_width
    return {"heads": heads, **({"key-value heads": key_heads} if key_heads and key_heads != heads else {})}


def _count(module: nn.Module, pattern: re.Pattern[str]) -> int:
    return next((v for name, v in vars(module).items() if type(v) is int and pattern.fullmatch(name)), 0)


def _check_heads(name: str, counts: dict[str, int], axis: str, size: int) -> None:
    common = math.gcd(*counts.values())
    sizes = " or ".join(f"{axis}={n}" for n in range(2, common + 1) if common % n == 0)
    for noun, count in counts.items():
        if count % size:
            raise ShardingError(
                f"Cannot split {repr(name) if name else 'the model'} over {axis}={size}: it has {count} "
                f"{noun}, and {count} % {size} != 0. {f'Use {sizes}, or leave' if sizes else 'Leave'} "
                "attention out of the plan."
            )
