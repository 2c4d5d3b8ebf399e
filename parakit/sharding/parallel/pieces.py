"""Between a DTensor and the piece of it that this rank computes with."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from parakit.tensors.compat.dtensor import local_tensor, with_piece


def laid_out_like(model: Tensor, local: Tensor) -> Tensor:
    """This rank's piece as a DTensor with the layout of `model`; as it is, if that is a plain tensor."""
    if not isinstance(model, DTensor):
        return local
    if model.device_mesh.get_coordinate() is None:  # There torch would give a 0-d tensor the shape (0,).
        return with_piece(model, local.new_empty(0))
    return DTensor.from_local(
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def working_piece(param: Tensor, grad_scale: float, dtype: torch.dtype | None) -> Tensor:
    """This rank's piece of a parameter. Its gradient flows back, times `grad_scale`."""
    return _Piece.apply(param, grad_scale, dtype if dtype and param.is_floating_point() else param.dtype)


class _Piece(torch.autograd.Function):
    # DTensor.to_local gives the gradient of an uneven piece other strides than its parameter has.

    @staticmethod
    def forward(ctx: Any, param: Tensor, grad_scale: float, dtype: torch.dtype) -> Tensor:
        ctx.param, ctx.grad_scale = param, grad_scale
        return local_tensor(param).detach().to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.to(ctx.param.dtype).contiguous()
        grad = grad if ctx.grad_scale == 1 else grad * ctx.grad_scale
        is_final = isinstance(ctx.param, DTensor) and not grad.requires_grad
        return (with_piece if is_final else laid_out_like)(ctx.param, grad), None, None
