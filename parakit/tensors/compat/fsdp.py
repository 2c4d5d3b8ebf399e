"""Private parts of FSDP2 and of modules that sharding needs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

# Parts of module names that torch's wrappers add, and that state dicts or users leave out.
WRAPPER_NAMES = frozenset({"_checkpoint_wrapped_module", "_orig_mod"})

TAKES_ANY_RANK_ORDER = "sort_ranks" in inspect.signature(torch.distributed.new_group).parameters


def replicate_unit(module: nn.Module, **options: Any) -> None:
    """As `fully_shard`, but every rank keeps whole parameters."""
    from torch.distributed._composable.replicate_with_fsdp import replicate

    replicate(module, **options)


def sharded_parameter(unit: Any, gathered: torch.Tensor) -> torch.Tensor:
    """The parameter of an FSDP unit of which this is the gathered copy."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    members = (member for group in groups for member in group.fsdp_params)
    return next(m.sharded_param for m in members if getattr(m, "_unsharded_param", None) is gathered)


def hook_as_output(unit: Any, tensor: torch.Tensor) -> None:
    """Has FSDP get ready for the unit's backward pass when a gradient reaches this tensor."""
    tensor.register_hook(unit._get_fsdp_state()._pre_backward)


def unobserved() -> AbstractContextManager[Any]:
    """Hides operations from dispatch modes, such as that of selective activation checkpointing."""
    return _disable_current_modes()


def own_initialiser(module: nn.Module) -> Callable[[], None] | None:
    """The method with which a module fills its own tensors."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
