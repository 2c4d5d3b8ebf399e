"""Copies the structure of a module, as it was before it was sharded or wrapped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from parakit.tensors.compat.state import _WRAPPED


def bare_copy(
    module: nn.Module,
    tensor_for: Callable[[Tensor], Tensor],
    inner: Callable[[nn.Module], str | None] = lambda _: None,
) -> tuple[nn.Module, dict[str, str]]:
    """A copy without hooks and wrappers, and for the name of each of its tensors the name in `module`.

    `tensor_for` gives what takes a tensor's place; ties stay. `inner` names the child that a further kind of
    wrapper is replaced by. All other attributes are shared with the original.
    """
    tensors: dict[int, Tensor] = {}
    names: dict[str, str] = {}
    no_hooks = {key: value for key, value in vars(nn.Module()).items() if key.endswith("_hooks")}

    def replacement(tensor: Tensor) -> Tensor:
        if id(tensor) not in tensors:
            new = tensor_for(tensor)
            is_parameter = isinstance(tensor, nn.Parameter)
            tensors[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if is_parameter else new
        return tensors[id(tensor)]

    def copy(old: nn.Module, new_path: str, old_path: str) -> nn.Module:
        if child := next((name for name in _WRAPPED if name in old._modules), None) or inner(old):
            return copy(old.get_submodule(child), new_path, f"{old_path}{child}.")
        new: Any = object.__new__(
            next(kind for kind in type(old).__mro__ if not issubclass(kind, FSDPModule))
        )
        state = vars(new)
        state.update(vars(old))
        state.update({key: hooks.copy() for key, hooks in no_hooks.items()})
        for patched in ("forward", "_compiled_call_impl"):
            state.pop(patched, None)
        for kind in ("_parameters", "_buffers"):
            state[kind] = {k: None if v is None else replacement(v) for k, v in state[kind].items()}
            names.update({new_path + key: old_path + key for key in state[kind]})
        state["_modules"] = {
            key: None if value is None else copy(value, f"{new_path}{key}.", f"{old_path}{key}.")
            for key, value in old._modules.items()
        }
        return new

    return copy(module, "", ""), names
