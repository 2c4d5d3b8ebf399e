"""Makes torch's own optimizers and GradScaler right on sharded models."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from torch import optim

from parakit.sharding.training.loss_scaling import unscale_together
from parakit.sharding.training.optimizer import ShardedOptimizer, fails_on_dtensors
from parakit.tensors.compat import patches
from parakit.tensors.describe import is_distributed


@cache
def support_stock_training() -> None:
    """From now on they take any mix of plain and sharded parameters."""
    patches.handle_lists(unscale_together)
    patches.before_steps(_step_in_its_place)


def _step_in_its_place(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """Has a ShardedOptimizer take the step, as the closure of an optimizer that holds no parameter."""
    if not fails_on_dtensors(type(optimizer)):
        return None
    if not any(is_distributed(param) for group in optimizer.param_groups for param in group["params"]):
        return None
    sharded = ShardedOptimizer([dict(group) for group in optimizer.param_groups], type(optimizer))
    sharded.param_groups, sharded.state = optimizer.param_groups, optimizer.state
    idle = object.__new__(type(optimizer))
    vars(idle).update(vars(optimizer), param_groups=[])
    return (idle, partial(sharded.step, *args[1:], **kwargs)), {}
