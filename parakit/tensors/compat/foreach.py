"""Elementwise operations on lists of tensors, run on this rank's pieces.

By itself DTensor refuses a list that also has plain tensors, and does nothing at all on a rank outside the
first entry's mesh.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from parakit.tensors.compat.dtensor import local_tensor

_FOREACH = (
    "abs add addcdiv addcmul clamp_max clamp_min copy div lerp maximum minimum mul neg pow reciprocal rsqrt "
    "sign sqrt sub zero"
)
_FUSED = "adagrad adam adamw sgd"


def elementwise_operations() -> Iterator[Any]:
    """Those that optimizers and moving averages use."""
    names = [f"_foreach_{name}{suffix}" for name in _FOREACH.split() for suffix in ("", "_")]
    for name in (*names, *(f"_fused_{name}_" for name in _FUSED.split())):
        if packet := getattr(torch.ops.aten, name, None):
            yield from (getattr(packet, kind) for kind in packet.overloads() if not kind.endswith("out"))


def run_on_pieces(operation: Any, args: Any, kwargs: Any, *, otherwise: Callable[..., Any]) -> Any:
    """One call for all positions whose tensors lie alike. Any other position goes to `otherwise`."""
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)]
    scalars = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, DTensor)]
    if len(set(map(len, lists))) != 1 or scalars:
        return otherwise(operation, args, kwargs)
    results: list[Any] = list(lists[0])
    alike, empty, unlike = [], [], []
    for position, tensors in enumerate(zip(*lists, strict=True)):
        if not _lie_alike(tensors):
            unlike.append(position)
        elif isinstance(tensors[0], DTensor) and not local_tensor(tensors[0]).numel():
            empty.append(position)  # Outside their mesh, empty pieces differ in shape.
        else:
            alike.append(position)
    if alike:
        pieces = operation(*_at(operation, args, alike, local_tensor), **kwargs)
        for position, piece in zip(alike, pieces or (), strict=False):
            results[position] = _laid_out_like(lists[0][position], piece)
    for position in unlike:
        (results[position],) = otherwise(operation, _at(operation, args, [position], None), kwargs) or [None]
    if not operation._schema.returns:
        return None
    for position in empty:
        results[position] = _laid_out_like(results[position], local_tensor(results[position]).clone())
    return results


def _lie_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether each element meets its counterparts on this rank. A plain 0-d tensor is a count or a rate."""
    first, *others = tensors
    if not isinstance(first, DTensor):
        return not any(isinstance(other, DTensor) for other in others)
    spec = first._spec
    return not any(placement.is_partial() for placement in spec.placements) and all(
        other._spec is spec or _place(other._spec) == _place(spec)
        if isinstance(other, DTensor)
        else other.ndim == 0
        for other in others
    )


def _place(spec: DTensorSpec) -> tuple[Any, ...]:
    return spec.placements, spec.shape, spec.mesh


def _at(
    operation: Any, args: Any, positions: list[int], take: Callable[[Tensor], Tensor] | None
) -> list[Any]:
    """The arguments of a call for these positions alone."""
    chosen = []
    for declared, arg in zip(operation._schema.arguments, args, strict=False):
        if isinstance(arg, list) and arg:
            arg = [arg[position] for position in positions]
            arg = list(map(take, arg)) if take and isinstance(arg[0], Tensor) else arg
        elif declared.name == "scalars":
            arg = arg[positions]
        chosen.append(arg)
    return chosen


def _laid_out_like(model: Tensor, piece: Tensor) -> Tensor:
    if not isinstance(model, DTensor):
        return piece
    spec = model._spec
    if piece.dtype != model.dtype:
        meta = TensorMeta(model.shape, model.stride(), piece.dtype)
        spec = DTensorSpec(spec.mesh, spec.placements, tensor_meta=meta)
    return DTensor(piece, spec, requires_grad=False)
