"""The two ways in which models keep experts: stacked in tensors, or listed as modules."""

from __future__ import annotations

import inspect

from torch import nn

from parakit.sharding.plan.layers import is_linear
from parakit.sharding.plan.units import has_forward, own_tensors


def is_listed(module: nn.Module) -> bool:
    """Whether each child of this module could be an expert."""
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def is_stacked(module: nn.Module) -> bool:
    """Whether this module has a matrix for each of several experts in one parameter."""
    return any(param.ndim == 3 for param in module.parameters(recurse=False)) and not is_listed(module)


def expert_count(module: nn.Module) -> int:
    if is_listed(module):
        return len(list(module.children()))
    return next(len(param) for param in module.parameters(recurse=False) if param.ndim == 3)


def stacked_tensors(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """The places of the tensors that have one entry for each expert. The experts share any others."""
    count = expert_count(module)
    return [
        (inner, attribute)
        for inner in module.modules()
        for attribute, tensor in own_tensors(inner).items()
        if tensor.shape[:1] == (count,) and (inner is module or (tensor.ndim > 1 and not is_linear(inner)))
    ]


def routing_arguments(module: nn.Module) -> list[str]:
    """The names of the arguments of a module's forward."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def expert_obstacle(module: nn.Module) -> str | None:
    """Why this module does not hold experts that can be spread, and the way out. None if it does."""
    kind = type(module).__name__
    if is_listed(module):
        if odd := [type(child).__name__ for child in module.children() if not has_forward(child)]:
            return f"its members must be experts, but a {odd[0]} has no forward. Name the list of those."
        return None
    if not is_stacked(module):
        return (
            f"it is a {kind}, and experts are the members of a ModuleList or ModuleDict, or are stacked "
            "in the 3-D parameters of one module. Name that list or that module."
        )
    if len(counts := {len(p) for p in module.parameters(recurse=False) if p.ndim == 3}) > 1:
        return f"its 3-D parameters need the experts along dim 0, but have {sorted(counts)} entries there."
    if len(arguments := routing_arguments(module)) != 3:
        return (
            f"{kind}.forward takes ({', '.join(arguments)}), and stacked experts must take the tokens, the "
            "experts chosen for each, and their weights. Leave it to fully_shard."
        )
    return None
