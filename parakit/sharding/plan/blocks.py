"""Finds the Colwise layers that feed Rowwise ones, and checks their attention heads.

This decides only where a gather is put off. The results are right whatever runs between the layers.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import nn

from parakit.errors import ShardingError
from parakit.sharding.plan.adapters import wrapped_layers
from parakit.sharding.plan.layers import is_linear, widths
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.rules import Activations, LayerRule
from parakit.sharding.plan.sequences import sequence_dims
from parakit.sharding.plan.styles import Colwise, Rowwise, Style
from parakit.sharding.plan.units import Path, has_forward, module_paths

QUERY_HEADS = re.compile(r"(n|num)_?(attention_|attn_|query_|q_)?heads?|heads")
KEY_HEADS = re.compile(r"(n|num)_?(kv|key_value)_heads?|kv_heads|n_heads?_kv")
HEAD_WIDTH = re.compile(r"(attention_)?head_(dim|size)|d_head|dim_head")

Styles = dict[nn.Module, Style]


def activation_rules(
    model: nn.Module,
    plan: PlanOptions,
    names: dict[nn.Module, str],
    styles: Styles,
    resharded: Collection[nn.Module],
) -> dict[nn.Module, LayerRule]:
    """For each layer that has a style or splits the sequence, the activations that it takes and returns."""
    rules = {layer: LayerRule(names[layer], style=style) for layer, style in styles.items()}
    candidates: dict[nn.Module, str] = {}
    for layer, style in styles.items():
        if not isinstance(style, Colwise | Rowwise) or not is_linear(layer):
            continue
        if isinstance(style, Colwise) and style.local and style.axis in plan.batch_axes:
            raise ShardingError(
                f"Cannot apply {style} to {names[layer]!r}: the ranks along {style.axis!r} bring different "
                "rows, so each needs all features of its own. Leave out local=True."
            )
        if plan.mesh.axis_size(style.axis) == 1 or style.axis in plan.batch_axes:
            continue
        if isinstance(style, Colwise) and (style.keep_split or style.local or layer in resharded):
            rules[layer] = replace(rules[layer], returns="share" if style.local else "split")
        if isinstance(style, Rowwise) or not (style.gather or layer in resharded):
            candidates[layer] = style.axis

    paths = {path[-1]: path for path in reversed(list(module_paths(model)))}
    for block, axis, layers in _blocks(candidates, styles, paths):
        columns = [layer for layer in layers if isinstance(styles[layer], Colwise)]
        for column in columns:
            rules[column] = replace(rules[column], returns="share" if _is_bare(rules[column]) else "split")
        takes: Activations = "share" if any(_is_bare(rules[column]) for column in columns) else "split"
        rules.update({row: replace(rules[row], takes=takes) for row in layers if row not in columns})
        pairs = _likely_pairs(layers, styles)
        for row, feeders in pairs.items():
            rules.update({column: replace(rules[column], feeds=names[row]) for column in feeders})
            holder = next(m for m in reversed(paths[feeders[0]][:-1]) if wrapped_layers(m) == [m])
            if heads := _heads(holder, feeders, row, is_only_pair=len(pairs) == 1):
                _check_heads(names[block], heads, axis, plan.mesh.axis_size(axis))
    for module, dim in sequence_dims(model, plan, names, styles).items():
        rules[module] = replace(rules.get(module) or LayerRule(names[module]), sequence_dim=dim)
    return rules


def _is_bare(rule: LayerRule) -> bool:
    return rule.returns == "share"


def _blocks(
    axes: dict[nn.Module, str], styles: Styles, paths: dict[nn.Module, Path]
) -> Iterator[tuple[nn.Module, str, list[nn.Module]]]:
    """Each module with Colwise and Rowwise layers along one axis that no module within it has paired."""
    below: dict[tuple[nn.Module, str], list[nn.Module]] = {}
    for layer, axis in axes.items():
        for ancestor in filter(has_forward, paths[layer][:-1]):
            below.setdefault((ancestor, axis), []).append(layer)
    taken = set[nn.Module]()
    for module, axis in sorted(below, key=lambda key: -len(paths[key[0]])):
        layers = [layer for layer in below[module, axis] if layer not in taken]
        if len({isinstance(styles[layer], Colwise) for layer in layers}) == 2:
            taken.update(layers)
            yield module, axis, layers


def likely_parts(column: nn.Module, row: nn.Module) -> list[tuple[int, ...]]:
    """The usual ways in which a fused layer's output is cut: gate and up, or query, key and value."""
    outputs, width = widths(column)[1], widths(row)[0]
    gated = [(width, width)] if outputs == 2 * width else []
    half, odd = divmod(outputs - width, 2)
    return gated + ([(width, half, half)] if half > 0 and not odd and width % half == 0 else [])


def _likely_pairs(layers: list[nn.Module], styles: Styles) -> dict[nn.Module, list[nn.Module]]:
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


def _heads(holder: nn.Module, columns: list[nn.Module], row: nn.Module, is_only_pair: bool) -> dict[str, int]:
    """The numbers of heads between a Rowwise layer and those that feed it: none unless it is attention."""
    heads, key_heads, head_width = (_count(holder, name) for name in (QUERY_HEADS, KEY_HEADS, HEAD_WIDTH))
    width, outputs = widths(row)
    if heads and head_width:
        is_attention = width == heads * head_width
    else:
        is_attention = width == outputs or ("att" in type(holder).__name__.lower() and is_only_pair)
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
