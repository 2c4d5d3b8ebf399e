"""Finds a model's layers of experts, from their names and their shapes."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from torch import nn

from parakit.sharding.auto.layers import base_layer, parents
from parakit.sharding.plan.expert_kinds import expert_count, is_listed, is_stacked
from parakit.sharding.plan.layers import is_linear, widths

_ROUTER = re.compile(r"(^|_)(gate|gating|router|routing|switch)(_|$)", re.IGNORECASE)


def find_experts(modules: Mapping[str, nn.Module], declared: Collection[str]) -> dict[str, nn.Module]:
    """The outermost modules that hold routed experts. Shared experts see every token, and are left out."""
    found: dict[str, nn.Module] = {}
    for name, wrapper in modules.items():
        module = base_layer(wrapper)
        if not found.keys().isdisjoint(parents(name)) or not (is_listed(module) or is_stacked(module)):
            continue
        if name in declared or _holds_experts(name, module, modules):
            found[name] = module
    return found


def _holds_experts(name: str, module: nn.Module, modules: Mapping[str, nn.Module]) -> bool:
    members = list(module.children()) if is_listed(module) else []
    if is_listed(module) and (any(map(is_listed, members)) or next(module.parameters(), None) is None):
        return False
    parts = name.split(".")
    own_name = next((part for part in reversed(parts) if not part.isdigit()), "")
    words = " ".join(
        [own_name, type(module).__name__, *{type(member).__name__ for member in members}]
    ).lower()
    if "shared" in own_name.lower() or expert_count(module) < 2:
        return False
    if "expert" in words:
        # A list of blocks that have experts is no list of experts.
        return not any(_holds_experts(n, m, {}) for n, m in _holders_within(members))
    beside = modules[next(parents(name))].named_children() if name and modules else ()
    routers = [base_layer(child) for label, child in beside if _ROUTER.search(label)]
    return any(is_linear(router) and widths(router)[1] == expert_count(module) for router in routers)


def _holders_within(members: list[nn.Module]) -> list[tuple[str, nn.Module]]:
    named = (pair for member in members for pair in member.named_modules())
    return [(name, module) for name, module in named if is_listed(module) or is_stacked(module)]
