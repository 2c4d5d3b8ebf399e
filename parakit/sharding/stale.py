"""Refuses to train tensors that the model no longer uses, which would silently change nothing."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from parakit.errors import ShardingError

_ATTRIBUTE = "_parakit_stale"
_CHECKED: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def mark_replaced(param: Tensor, name: str) -> None:
    """Notes that `shard` has put another parameter in the place of this one."""
    vars(param)[_ATTRIBUTE] = (
        f"pk.shard has replaced the parameter {name!r}, but this is the one from before. Make the optimizer "
        "after pk.shard. If a module outside the sharded one shares it, shard a module that contains both."
    )
    _CHECKED.clear()
    _watch_optimizers()


def mark_gathered(param: Tensor, name: str) -> None:
    """Notes that this is FSDP's whole copy of a parameter, which lives from a forward to its backward."""
    if _ATTRIBUTE not in vars(param):
        vars(param)[_ATTRIBUTE] = (
            f"This is FSDP's temporary copy of {name!r}, taken between a forward pass and its backward pass. "
            "Call model.reshard() before model.parameters(), or run that forward under torch.no_grad()."
        )


def check_current(params: Iterable[Tensor]) -> None:
    """Raises a ShardingError if any of these has been marked."""
    for param in params:
        if _ATTRIBUTE in vars(param):
            raise ShardingError(vars(param)[_ATTRIBUTE])


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: Optimizer, *_: object) -> None:
    if optimizer not in _CHECKED:
        check_current(param for group in optimizer.param_groups for param in group["params"])
        _CHECKED.add(optimizer)
