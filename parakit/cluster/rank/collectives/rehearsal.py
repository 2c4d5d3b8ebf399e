"""The guard's NCCL paths on a machine without a GPU for each rank."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from parakit.cluster.rank.collectives.staging import leaves
from parakit.tensors.compat.c10d import method_of

STAND_IN = "gloo as nccl"


def is_rehearsing() -> bool:
    return os.environ.get("PARAKIT_REHEARSE_NCCL") == "1"


def pose_as_own_host(rank: int) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for hosts. They then talk over sockets."""
    os.environ.update(NCCL_HOSTID=f"parakit-rank-{rank}", NCCL_IB_DISABLE="1")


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
        work = method_of(self._group, method)(*arguments)
        if method not in ("send", "recv"):
            return work
        work.wait()  # Unlike NCCL's, this handle can be waited for only once, and must be.
        return None
