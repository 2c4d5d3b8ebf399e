"""What saving and loading both need to know about the objects in a state."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from parakit.geometry.spec import TensorSpec
from parakit.tensors.compat.dtensor import is_sharded_tensor, local_tensor
from parakit.tensors.compat.state import unwrapped_names
from parakit.tensors.describe import spec_of


class ParameterName(NamedTuple):
    """A parameter's name within a module, and what turns that into its dotted path in the state."""

    prefix: str
    name: str


class ModuleEntries(NamedTuple):
    """A module's state_dict as it gave it, and the same entries by their names without wrappers."""

    raw: dict[str, Any]
    by_name: dict[str, Any]


def is_stateful(value: object) -> bool:
    kind = type(value)
    return callable(getattr(kind, "state_dict", None)) and callable(getattr(kind, "load_state_dict", None))


def module_entries(module: nn.Module) -> ModuleEntries:
    try:
        raw = module.state_dict(keep_vars=True)
    except TypeError:  # An override that takes no arguments.
        raw = module.state_dict()
    return ModuleEntries(raw, dict(zip(unwrapped_names(module, raw), raw.values(), strict=True)))


def parameters_in(module: nn.Module, path: str) -> Iterator[tuple[int, ParameterName]]:
    """The id of each parameter with each of its names."""
    prefix = f"{path}." if path else ""
    named = dict(module.named_parameters(remove_duplicate=False))
    for name, parameter in zip(unwrapped_names(module, named), named.values(), strict=True):
        yield id(parameter), ParameterName(prefix, name)


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements of the same memory, as tied weights are."""
    if is_sharded_tensor(tensor):
        return id(tensor)
    local = local_tensor(tensor)
    whole = (tensor.shape, tensor.placements) if isinstance(tensor, DTensor) else None
    view = (local.storage_offset(), local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg())
    return local.untyped_storage(), view, whole


def checked_spec(tensor: torch.Tensor) -> TensorSpec | str:
    """A tensor's spec, or why its memory cannot stand for its values."""
    if nn.parameter.is_lazy(tensor):
        return "is a lazy module's parameter, which has no values before its first forward"
    if not is_sharded_tensor(tensor):
        local = local_tensor(tensor)
        if local.layout is not torch.strided or local.is_quantized or local.is_nested:
            return "is a sparse, quantized or nested tensor; use its dense form, or its parts"
        if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"is a {type(local).__qualname__}, which is not plain memory; use the tensors inside it"
    spec = spec_of(tensor)
    if spec.partial:
        return (
            f"is Partial: it awaits a reduction over {', '.join(spec.partial)}. "
            "Reduce it first, with pk.reshard(x, pk.layout_of(x))"
        )
    return spec
