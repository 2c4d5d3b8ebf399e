"""What saving and loading both need to know about the objects in a state."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.box import Box
from parakit.geometry.spec import TensorSpec
from parakit.tensors.compat.dtensor import is_sharded_tensor, local_tensor
from parakit.tensors.compat.state import has_own_dispatch, unwrapped_names
from parakit.tensors.describe import local_pieces, spec_of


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


def pieces_of(tensor: torch.Tensor, held: Box) -> list[tuple[Box, torch.Tensor]]:
    """`local_pieces`, with a short cut for the usual case that the box `held` is all that this rank has."""
    local = local_tensor(tensor)
    return (
        [(held, local)] if type(local) is torch.Tensor and local.shape == held.sizes else local_pieces(tensor)
    )


class Memory(NamedTuple):
    """The addresses that a tensor's elements lie between. If it `is_short`, some elements share one."""

    device: int
    start: int
    stop: int
    is_short: bool


class Examined(NamedTuple):
    """`identity` is equal for live tensors that are the same elements of the same memory, as ties are."""

    spec: TensorSpec
    identity: Hashable
    is_meta: bool
    overlaps_itself: bool
    memory: Memory | None = None


def examine(tensor: Any) -> Examined | str:
    """What a checkpoint needs to know of a tensor, or why its memory cannot stand for its values."""
    local = local_tensor(tensor)
    if type(local) not in (torch.Tensor, nn.Parameter):
        if nn.parameter.is_lazy(local):
            return "is a lazy module's parameter, which has no values before its first forward"
        if is_sharded_tensor(tensor):
            is_meta = any(shard.tensor.is_meta for shard in tensor.local_shards())
            return Examined(spec_of(tensor), id(tensor), is_meta, False)
        if has_own_dispatch(local):
            return f"is a {type(local).__qualname__}, which is not plain memory; use the tensors inside it"
    if local.layout is not torch.strided or local.is_quantized or local.is_nested:
        return "is a sparse, quantized or nested tensor; use its dense form, or its parts"
    try:
        spec = spec_of(tensor)
    except ShardingError as error:
        return f"has no layout that parakit can use: {str(error).rstrip('.')}"
    if spec.partial:
        return (
            f"is Partial: it awaits a reduction over {', '.join(spec.partial)}. "
            "Reduce it first, with pk.reshard(x, pk.layout_of(x))"
        )
    shape, strides, start, nbytes = local.shape, local.stride(), local.data_ptr(), local.nbytes
    view = (shape, strides, local.is_conj(), local.is_neg(), spec)
    overlaps = 0 in strides and any(size > 1 and not step for size, step in zip(shape, strides, strict=True))
    if (is_meta := local.is_meta) or not (start and nbytes):
        return Examined(spec, (local.untyped_storage(), local.storage_offset(), view), is_meta, overlaps)
    extent, device = nbytes, local.get_device()
    if not local.is_contiguous():
        extent = (
            1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        ) * local.itemsize
    return Examined(
        spec, (device, start, view), False, overlaps, Memory(device, start, start + extent, extent < nbytes)
    )
