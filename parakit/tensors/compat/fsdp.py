"""Private parts of FSDP2 and of modules that sharding needs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

# Parts of module names that torch's wrappers add, and that state dicts or users leave out.
WRAPPER_NAMES = frozenset({"_checkpoint_wrapped_module", "_orig_mod"})

TAKES_ANY_RANK_ORDER = "sort_ranks" in inspect.signature(torch.distributed.new_group).parameters


def replicate_unit(module: nn.Module, **options: Any) -> None:
    """As `fully_shard`, but every rank keeps whole parameters."""
    from torch.distributed._composable.replicate_with_fsdp import replicate

    replicate(module, **options)


def sharded_parameter(unit: Any, gathered: torch.Tensor) -> torch.Tensor:
    """The parameter of an FSDP unit of which this is the gathered copy."""
    members = (member for group in _groups(unit) for member in group.fsdp_params)
    return next(m.sharded_param for m in members if getattr(m, "_unsharded_param", None) is gathered)


def _groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def reducing_groups(unit: Any) -> list[torch.distributed.ProcessGroup]:
    """The ranks over which a unit averages its gradients."""
    meshes = [group.mesh_info.mesh for group in _groups(unit)]
    return [(mesh._flatten() if mesh.ndim > 1 else mesh).get_group() for mesh in meshes]


@contextmanager
def no_sync(unit: Any) -> Iterator[None]:
    """As `set_requires_gradient_sync(False)` on this unit alone, for a while."""
    before = [(group, group.reduce_grads, group.all_reduce_grads) for group in _groups(unit)]
    unit.set_requires_gradient_sync(False, recurse=False)
    try:
        yield
    finally:
        for group, reduces, all_reduces in before:
            group.reduce_grads, group.all_reduce_grads = reduces, all_reduces


def is_accumulating(unit: Any) -> bool:
    """Whether a unit holds gradients that it has not reduced, or would after a backward pass."""
    return any(
        not (group.reduce_grads and group.all_reduce_grads)
        or group._partial_reduce_output is not None
        or any(
            member.unsharded_accumulated_grad is not None
            or getattr(getattr(member, "_unsharded_param", None), "grad", None) is not None
            for member in group.fsdp_params
        )
        for group in _groups(unit)
    )


def hook_as_output(unit: Any, tensor: torch.Tensor) -> None:
    """Has FSDP get ready for the unit's backward pass when a gradient reaches this tensor."""
    tensor.register_hook(unit._get_fsdp_state()._pre_backward)


def unhook_unit(unit: Any) -> None:
    """From now on a call of the unit gathers nothing. `run_as_unit` does."""
    state = unit._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()


def run_as_unit(unit: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function as FSDP calls the unit's forward, but leaves the unit out of the order of prefetching.

    Otherwise ranks that run different units would gather those that they share at different times.
    """
    state = unit._get_fsdp_state()
    args, _ = state._pre_forward(unit, args, {})
    output = state._post_forward(unit, args, function(*args))
    for group in _groups(unit):
        if group._post_forward_indices:
            del group.comm_ctx.post_forward_order[group._post_forward_indices.pop()]
    return output


def own_initialiser(module: nn.Module) -> Callable[[], None] | None:
    """The method with which a module fills its own tensors; not one that a wrapper fetches from within."""
    names = ("reset_parameters", "_reset_parameters")
    return next((getattr(module, n) for n in names if hasattr(type(module), n) or n in vars(module)), None)
