"""Has torch choose the kernels that it would on a GPU. None of them runs, so the tensors stay on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from parakit.tensors.compat import fakes

_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256


@contextmanager
def gpu_kernels() -> Iterator[None]:
    with (
        fakes.replaced_composites(
            {"scaled_dot_product_attention": _attention, "dropout": _dropout, "rms_norm": _rms_norm}
        ),
        fakes.foreach_by_default(),
    ):
        yield


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Flash attention if it can, then the memory-efficient kernel, and else one that stores all scores."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype))
    tensors = query, key, value
    can_fuse = all(x.ndim == 4 and x.stride(-1) == 1 and len(x) == len(query) and x.numel() for x in tensors)
    if can_fuse and query.dtype in _HALVES and attn_mask is None:
        is_square = not is_causal or query.shape[2] == key.shape[2]
        if is_square and query.shape[3] == value.shape[3] <= _WIDEST_FLASH_HEAD:
            return fakes.flash_attention(*tensors, dropout_p, is_causal, scale=scale)
    is_aligned = all(x.shape[-1] * x.itemsize % 16 == 0 for x in tensors)
    if can_fuse and is_aligned and query.dtype != torch.float64 and query.shape[1] == key.shape[1]:
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return fakes.efficient_attention(*tensors, bias, trains, dropout_p, is_causal, scale=scale)
    return fakes.math_attention(*tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """It keeps a mask of bools, where the CPU keeps one of floats."""
    return torch.native_dropout(x, p, train)[0] if train and p else x


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    return fakes.FusedRmsNorm.apply(x, shape, weight, eps)
