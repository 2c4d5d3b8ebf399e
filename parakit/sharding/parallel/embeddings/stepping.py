"""Keeps torch's optimizers from skipping parameters that share a group with a table on one rank.

An operation on a list of DTensors does nothing on a rank outside the first one's mesh.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from parakit.errors import ShardingError
from parakit.sharding.training.optimizer import ShardedOptimizer


@cache
def watch_optimizers() -> None:
    """From now on, such a group is stepped one parameter at a time, or refused if it is fused."""
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *_: object) -> None:
    if isinstance(optimizer, ShardedOptimizer):
        return
    for group in optimizer.param_groups:
        params, foreach = group["params"], group.get("foreach", False)
        if foreach is None:  # Torch's default.
            foreach = bool(params) and not params[0].is_cpu
        if (foreach or group.get("fused")) and _mixes_owners(params):
            if group.get("fused"):
                raise ShardingError(
                    f"A fused {type(optimizer).__name__} cannot step a Tablewise table together with "
                    "parameters on other ranks. Use pk.ShardedOptimizer, or leave out fused=True."
                )
            group["foreach"] = optimizer.defaults["foreach"] = False  # `zero_grad` reads the defaults.


def _mixes_owners(params: list[Tensor]) -> bool:
    meshes = {param.device_mesh for param in params if isinstance(param, DTensor) and param.grad is not None}
    return len(meshes) > 1 and any(mesh.size() == 1 for mesh in meshes)
