"""Cuts a model into a pipeline's stages."""

from __future__ import annotations

from torch import nn

from parakit.errors import ShardingError
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.pipeline import Stage
from parakit.sharding.plan.placing import Placing


def place_stages(
    model: nn.Module, plan: PlanOptions, names: dict[nn.Module, str], tensors: list[Placing]
) -> tuple[Stage, ...]:
    """Moves each tensor's layout to the ranks of its stage."""
    if plan.pipeline is not None:
        raise ShardingError("parakit has no pipeline parallelism.")
    return ()
