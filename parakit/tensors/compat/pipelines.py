"""Private parts of modules, function modes and FSDP2 that a pipeline's stage needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch.distributed.fsdp import FSDPModule

from parakit.tensors.compat import resets
from parakit.tensors.compat.fsdp import hook_as_output

# The attributes that every module has.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_STEP_OPTIONS = {
    "post_forward_mesh_info": None,
    "reshard_after_backward": False,
    "reduce_grads": False,
    "all_reduce_grads": False,
}


def is_stored(module: nn.Module, name: str) -> bool:
    """Whether one of a module's own tensors is in its state dict."""
    return name not in module._non_persistent_buffers_set


def hook_tables(module: nn.Module) -> tuple[dict[int, Callable[..., Any]], ...]:
    """A module's forward pre-hooks and its forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or itself."""
    return tensor if tensor._base is None else tensor._base


def in_custom_function() -> bool:
    """Whether this is the forward of an autograd.Function, which will give its results a history."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def without_memory(kind: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass that has a shape and nothing else."""
    wrapper = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


@cache
def draws_random_numbers(name: str) -> bool:
    """Whether a function of torch with this name may."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    is_tagged = any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
    return is_tagged or any(word in name for word in ("dropout", "gumbel", "normal_", "uniform_"))


@contextmanager
def suspended(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    """Takes one function mode off the stack for a while, wherever it lies in it."""
    stack = overrides._get_current_function_mode_stack()
    _set_modes([each for each in stack if each is not mode])
    try:
        yield
    finally:
        _set_modes(stack)


def _set_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


def _states(root: Any) -> list[Any]:
    state = root._get_fsdp_state()
    state._lazy_init()
    return state._state_ctx.all_states


def _groups(root: Any) -> list[Any]:
    return [group for state in _states(root) for group in resets._groups_of(state)]


@contextmanager
def staying_gathered(root: FSDPModule) -> Iterator[None]:
    """Within it a unit is gathered once, and keeps its gradients whole."""
    before = [(group, {name: getattr(group, name) for name in _STEP_OPTIONS}) for group in _groups(root)]
    try:
        vars(root)["reshard"] = lambda: None
        for group, _ in before:
            vars(group).update(_STEP_OPTIONS)
        yield
    finally:
        vars(root).pop("reshard", None)
        for group, options in before:
            vars(group).update(options)


def end_forward(root: Any, results: Sequence[Tensor]) -> None:
    """Does what the root's forward hook would have done, had its forward not been left halfway."""
    root._get_fsdp_state()._post_forward(root, (), None)
    for tensor in results:
        if tensor.grad_fn is not None:
            hook_as_output(root, tensor)


def end_step(root: Any, *, reduce: bool) -> None:
    """Frees what is gathered. With `reduce`, it first reduces the gradients that have accumulated."""
    if reduce:
        root._get_fsdp_state()._root_post_backward_final_callback()
    for group in _groups(root):
        group.reshard()
        group._post_forward_indices.clear()
    root._get_fsdp_state()._comm_ctx.post_forward_order.clear()


def drop_step(root: Any) -> None:
    """Forgets a broken step and its unreduced gradients, without a collective."""
    resets.reset_fsdp([unit for unit in root.modules() if isinstance(unit, FSDPModule)], keep_gradients=False)
    for member in (member for group in _groups(root) for member in group.fsdp_params):
        if (gathered := getattr(member, "_unsharded_param", None)) is not None:
            gathered.grad = None
