"""How far one tensor is from another, or from the part of it that it stands for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

Index = tuple[tuple[int, tuple[int, ...]], ...]  # For some dims, the places along them.

_MOST_FUSED = 3  # Query, key and value.
_HUGE = 1e30


def relative_error(value: Tensor, plain: Tensor) -> float:
    """The norm of the difference over that of `plain`. Infinities and NaNs must be in the same places."""
    if value.shape != plain.shape:
        return math.inf
    if value.dtype == plain.dtype and torch.equal(value, plain):
        return 0.0
    dtype = torch.promote_types(torch.promote_types(value.dtype, plain.dtype), torch.float32)
    value, plain = value.to(dtype), plain.to(dtype)
    difference, size = _norm(value - plain), _norm(plain)
    if not math.isfinite(difference + size) or size > _HUGE:
        # Masks are made of such numbers, beside which no error would show.
        masked = ~(plain.abs() < _HUGE) & ((value == plain) | (value.isnan() & plain.isnan()))
        difference, size = _norm((value - plain).masked_fill(masked, 0)), _norm(plain.masked_fill(masked, 0))
    error = difference / size if size else math.inf if difference else 0.0
    return math.inf if math.isnan(error) else error


def share_error(share: Tensor, plain: Tensor, ranks: int) -> float:
    """The error of a tensor that does not say which part it is, against the part that fits it best."""
    errors = (relative_error(share, take(plain, index)) for index in parts_like(share, plain, ranks))
    return min(errors, default=math.inf)


def parts_like(share: Tensor, plain: Tensor, ranks: int) -> Iterator[Index]:
    """The usual ways to cut a tensor of this shape out of `plain`, for up to `ranks` ranks."""
    if share.ndim == plain.ndim:
        dims = [dim for dim in range(plain.ndim) if share.shape[dim] != plain.shape[dim]]
        if len(dims) <= 2:
            cuts = [[(d, places) for places in _cuts(plain.shape[d], share.shape[d], ranks)] for d in dims]
            yield from itertools.product(*cuts)


def take(tensor: Tensor, index: Index) -> Tensor:
    for dim, places in index:
        tensor = tensor.index_select(dim, torch.tensor(places, dtype=torch.int64, device="cpu"))
    return tensor


def _cuts(length: int, wanted: int, ranks: int) -> set[tuple[int, ...]]:
    cuts = set()
    for fused in (count for count in range(1, _MOST_FUSED + 1) if length % count == 0):
        places = torch.arange(length, device="cpu").view(fused, length // fused)
        for count in range(2, ranks + 1):
            for part in (*places.chunk(count, 1), *places.tensor_split(count, 1)):
                if part.numel() == wanted:
                    cuts.add(tuple(part.flatten().tolist()))
    return cuts if wanted else {()}


def _norm(tensor: Tensor) -> float:
    norm = torch.linalg.vector_norm(tensor).item()
    if 1e-12 < norm < 1e12:
        return norm
    # Squares under- or overflow in float32.
    return torch.linalg.vector_norm(tensor.to(torch.promote_types(tensor.dtype, torch.float64))).item()
