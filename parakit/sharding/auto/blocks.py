"""Finds a model's repeated blocks, which become its FSDP units."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import torch
from torch import nn

from parakit.sharding.auto.layers import parents
from parakit.sharding.plan.units import ModuleRule, find_units, has_forward


def repeated_blocks(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The outermost members of lists. What lies within one, such as an expert, may not run on every rank."""
    blocks: dict[str, nn.Module] = {}
    for name, module in modules.items():
        holder = modules[next(parents(name), "")]
        if not name or not blocks.keys().isdisjoint(parents(name)) or "expert" in name.lower():
            continue
        is_repeated = isinstance(holder, nn.Sequential) and Counter(map(type, holder))[type(module)] > 1
        is_listed = isinstance(holder, nn.ModuleList) and next(module.children(), None) is not None
        if (is_repeated or is_listed) and has_forward(module) and _size(module):
            blocks[name] = module
    return blocks


def unit_rule(modules: Mapping[str, nn.Module], blocks: Mapping[str, nn.Module]) -> ModuleRule:
    """The classes of the blocks, less any that also has a use within a block."""
    inner = tuple(type(m) for name, m in modules.items() if not blocks.keys().isdisjoint(parents(name)))
    kinds = {type(block) for block in blocks.values()}
    alone = {kind for kind in kinds if not any(issubclass(other, kind) for other in set(inner))}
    if alone or not blocks:
        return alone or None
    return min(map(_size, blocks.values()))


def odd_dtypes(model: nn.Module, rule: ModuleRule) -> set[nn.Parameter]:
    """The trained parameters whose dtype is not that of most of their unit, which FSDP would refuse."""
    odd: set[nn.Parameter] = set()
    for unit in find_units(model, rule).values():
        trained = [param for param in unit.params if param.requires_grad and param.ndim]
        sizes: Counter[torch.dtype] = Counter()
        for param in trained:
            sizes[param.dtype] += param.numel()
        odd.update(param for param in trained if param.dtype != sizes.most_common(1)[0][0])
    return odd


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())
