"""Which plan has been applied to a module."""

from __future__ import annotations

from typing import Any

from torch import nn

ATTRIBUTE = "_parakit_mark"


def plan_of(module: nn.Module) -> Any:
    """The ShardingPlan that was applied to this module or to one that contains it, or None."""
    found = vars(module).get(ATTRIBUTE)
    return found.plan if found else None
