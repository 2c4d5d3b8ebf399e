"""Private parts of DTensor and ShardedTensor."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["StridedShard", "is_sharded_tensor", "local_tensor", "restore_dims", "trained_piece"]


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that this rank holds of a DTensor, with no autograd node; a plain tensor as it is."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def trained_piece(param: torch.Tensor) -> torch.Tensor:
    """As `to_local()`, for a contiguous parameter. Its backward is faster, and works outside the mesh."""
    return _TrainedPiece.apply(param)


class _TrainedPiece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: DTensor) -> torch.Tensor:
        ctx.spec = param._spec
        return param._local_tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> DTensor:
        return DTensor(grad.contiguous(), ctx.spec, requires_grad=False)


def restore_dims(tensor: DTensor) -> DTensor:
    """On a rank outside the mesh torch keeps a 1-D empty tensor, which breaks `to_local`'s backward."""
    if tensor.ndim > 1 and tensor.device_mesh.get_coordinate() is None:
        tensor._local_tensor = tensor._local_tensor.detach().new_empty((0,) * tensor.ndim)
    return tensor


def is_sharded_tensor(value: Any) -> bool:
    """Whether this is a ShardedTensor, the predecessor of DTensor."""
    # Nobody can hold one without having imported its module, and importing it is slow.
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(value, module.ShardedTensor)
