"""Private parts of DTensor and ShardedTensor."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = [
    "StridedShard",
    "is_sharded_tensor",
    "local_tensor",
    "make_dtensor",
    "with_piece",
]


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that this rank holds of a DTensor, with no autograd node; a plain tensor as it is."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def with_piece(like: torch.Tensor, local: torch.Tensor) -> DTensor:
    """A DTensor laid out like another, quickly and outside autograd."""
    assert isinstance(like, DTensor)
    return DTensor(local, like._spec, requires_grad=False)


def make_dtensor(
    local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """As `DTensor.from_local` for a contiguous tensor, but right on a rank outside the mesh too."""
    size, stride = torch.Size(shape), torch.empty(tuple(shape), device="meta").stride()
    if mesh.get_coordinate() is not None:
        return DTensor.from_local(local, mesh, placements, shape=size, stride=stride)
    # There torch gives a 0-d tensor the shape (0,), and keeps a 1-D piece that breaks `to_local`'s backward.
    spec = DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(size, stride, local.dtype))
    empty = local.detach().new_empty((0,) * max(1, len(size)))
    return DTensor(empty, spec, requires_grad=local.requires_grad)


def is_sharded_tensor(value: Any) -> bool:
    """Whether this is a ShardedTensor, the predecessor of DTensor."""
    # Nobody can hold one without having imported its module, and importing it is slow.
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(value, module.ShardedTensor)
