"""The guard's NCCL paths on a machine without a GPU for each rank."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist

from parakit.cluster.rank.collectives.staging import leaves
from parakit.tensors.compat.c10d import method_of

STAND_IN = "gloo as nccl"
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)


def is_rehearsing() -> bool:
    return os.environ.get("PARAKIT_REHEARSE_NCCL") == "1"


def prepare(device: torch.device, rank: int) -> None:
    """For a rank that uses NCCL without a GPU of its own."""
    if device.type == "cuda":  # NCCL refuses two ranks on one GPU, unless it takes them for hosts.
        os.environ.update(NCCL_HOSTID=f"parakit-rank-{rank}", NCCL_IB_DISABLE="1")
    else:  # Torch logs it with each error of a collective.
        torch.cuda.nccl.version = lambda: (0, 0, 0)


class NcclStandIn:
    """A gloo group for CPU tensors, which refuses what NCCL refuses."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank = group.rank

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        if any(tensor.is_sparse or not tensor.is_contiguous() for tensor in leaves(arguments)):
            raise ValueError("NCCL takes only dense, contiguous tensors.")
        if hasattr(arguments[-1], "reduceOp") and arguments[-1].reduceOp.op in _BITWISE:
            raise ValueError("NCCL has no bitwise reductions.")
        work = method_of(self._group, method)(*arguments)
        if method not in ("send", "recv"):
            return work
        work.wait()  # Unlike NCCL's, this handle can be waited for only once, and must be.
        return None
