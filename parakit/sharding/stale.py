"""Refuses to train tensors that the model no longer uses, which would silently change nothing."""

from __future__ import annotations

import weakref

from torch import Tensor, nn
from torch.optim import Optimizer

from parakit.errors import ShardingError
from parakit.tensors.compat.fsdp import sharded_parameter
from parakit.tensors.compat.patches import before_steps

_REPLACED, _GATHERED = "_parakit_replaced", "_parakit_gathered"
_CHECKED: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def mark_replaced(param: Tensor, name: str) -> None:
    """Notes that `shard` has put another parameter in the place of this one."""
    vars(param)[_REPLACED] = name
    _CHECKED.clear()
    before_steps(_check_optimizer)


def mark_gathered(param: Tensor, name: str, unit: nn.Module) -> None:
    """Notes that this is FSDP's whole copy of a parameter, which lives from a forward to its backward."""
    if _GATHERED not in vars(param):
        vars(param)[_GATHERED] = (name, weakref.ref(unit))


def trained_parameter(param: Tensor) -> Tensor:
    """The parameter itself, also when given FSDP's copy of it. One that `shard` replaced is an error."""
    if _REPLACED in vars(param):
        raise ShardingError(
            f"pk.shard has replaced the parameter {vars(param)[_REPLACED]!r}, but this is the one from "
            "before. Make the optimizer after pk.shard. If a module outside the sharded one shares it, "
            "shard a module that contains both."
        )
    return sharded_parameter(vars(param)[_GATHERED][1](), param) if _GATHERED in vars(param) else param


def _check_optimizer(optimizer: Optimizer, *_: object) -> None:
    if optimizer not in _CHECKED:
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if trained_parameter(param) is not param:
                raise ShardingError(
                    f"The optimizer holds FSDP's temporary copy of {vars(param)[_GATHERED][0]!r}, since it "
                    "was made between a forward pass and its backward pass. Call model.reshard() and make "
                    "it again."
                )
        _CHECKED.add(optimizer)
