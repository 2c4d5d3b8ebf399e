"""Tensor subclasses that wrap other tensors, such as 8-bit optimizer state, as dicts of their parts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from parakit.checkpoint.state.per_rank import PerRank
from parakit.checkpoint.tree.nodes import SUBCLASS_KEY
from parakit.errors import CheckpointError
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.describe import spec_of
from parakit.tensors.groups import current_rank

SHARDED = "DTensor"
"""The class on record for a DTensor whose share is a subclass. Only its own rank can use such a share."""


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether what this rank holds of a tensor is made of inner tensors, and says which."""
    local = local_tensor(tensor)
    kind = type(local)
    is_plain = kind is torch.Tensor or kind is nn.Parameter
    return not is_plain and hasattr(kind, "__tensor_flatten__") and not local.is_nested


def take_apart(tensor: Any) -> dict[str, Any]:
    local: Any = local_tensor(tensor)
    if isinstance(tensor, DTensor):
        return {SUBCLASS_KEY: SHARDED, "shares": PerRank({"place": place_of(tensor), "tensor": local})}
    names, context = local.__tensor_flatten__()
    return {
        SUBCLASS_KEY: _name_of(type(local)),
        "shape": tuple(local.shape),
        "strides": tuple(local.stride()),
        "context": context,
        "inner": {name: getattr(local, name) for name in names},
    }


def place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The whole shape, and the boxes of it that this rank holds."""
    spec = spec_of(tensor)
    return tuple(spec.shape), *((box.offsets, box.sizes) for box in spec.boxes(current_rank()))


def imported_class(name: Any) -> Any:
    """The wrapper class of this name, or None. Nothing is imported because a checkpoint names it."""
    found = [kind for kind in _subclasses(torch.Tensor) if _name_of(kind) == name]
    # A class that a notebook has defined anew comes after its earlier versions.
    return found[-1] if found and hasattr(found[-1], "__tensor_unflatten__") else None


def put_together(kind: Any, parts: dict[str, Any], path: str) -> torch.Tensor:
    """The inverse of `take_apart`, around inner tensors that are yet to be filled."""
    inner = parts["inner"]
    tensor = kind.__tensor_unflatten__(dict(inner), parts["context"], parts["shape"], parts["strides"])
    for name, given in inner.items():
        held = getattr(tensor, name)
        if held is not given and (is_wrapper(held) or held.data_ptr() != given.data_ptr()):
            raise CheckpointError(
                f"Cannot build {path!r}: a {kind.__name__} copies its {name!r} when it is made. Load into a "
                "state that has such a tensor already."
            )
    return tensor


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type[object]) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
