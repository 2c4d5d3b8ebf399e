"""Gradients that are averaged together, in one flat buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.tensors.compat.dtensor import local_tensor

BUCKET_MB = 25
CommHook = Callable[["Bucket"], "torch.Future[Tensor]"]


@dataclass(eq=False)
class Member:
    """A parameter whose gradient is multiplied by `scale` as it arrives, and then averaged over `group`."""

    name: str
    owners: list[tuple[nn.Module, str]]
    group: dist.ProcessGroup | None
    scale: int = 1
    param: Any = field(init=False, default=None)  # The tensor that is in its place now.

    @property
    def expects_sparse(self) -> bool:
        return all(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m, _ in self.owners)


def fill_buckets(members: Iterable[Member], megabytes: float) -> list[list[Member]]:
    """In the order in which they would fill up. It goes by whole shapes, so every rank gets the same."""
    filling: dict[Any, list[Member]] = {}
    sizes: dict[Any, int] = {}
    full = []
    for member in members:
        param = member.param
        kind = (member.group, param.dtype, param.device)
        pieces = param.device_mesh.size() if isinstance(param, DTensor) else 1
        filling[kind] = filling.pop(kind, [])  # Last touched, last sent.
        filling[kind].append(member)
        sizes[kind] = sizes.get(kind, 0) + param.numel() * param.element_size() // pieces
        if sizes[kind] >= megabytes * 2**20:
            full.append(filling.pop(kind))
            del sizes[kind]
    return [*full, *filling.values()]


class Bucket:
    """A copy of some gradients, on its way. It has the methods of the GradBucket that DDP's hooks expect."""

    def __init__(self, members: list[Member], index: int, is_last: bool, dtype: torch.dtype | None) -> None:
        self._members, self._index, self._is_last = members, index, is_last
        self._pieces = [local_tensor(member.param) for member in members]
        grads = [member.param.grad for member in members]
        flat = torch.cat(
            [
                piece.new_zeros(piece.numel()) if grad is None else _dense(grad).reshape(-1)
                for piece, grad in zip(self._pieces, grads, strict=True)
            ]
        )
        self._flat = flat.to(dtype) if dtype and flat.is_floating_point() else flat

    def send(self, hook: CommHook | None) -> None:
        group = self._members[0].group
        assert group is not None
        self._is_hooked = hook is not None
        self._work: Any = (
            hook(self) if hook else dist.all_reduce(self._flat.div_(group.size()), group=group, async_op=True)
        )

    def receive(self) -> list[Member]:
        """Puts the averages in place of the gradients. Returns the members that had none."""
        result = self._work.wait()
        if self._is_hooked:
            self._flat = result[0] if isinstance(result, list) else result
        lacking = [member for member in self._members if member.param.grad is None]
        for member, average in zip(self._members, self.gradients(), strict=True):
            if member.param.grad is None or member.param.grad.is_sparse:
                member.param.grad = torch.empty_like(member.param)
            local_tensor(member.param.grad).copy_(average)
        return lacking

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> Tensor:
        return self._flat

    def set_buffer(self, buffer: Tensor) -> None:
        self._flat = buffer

    def gradients(self) -> list[Tensor]:
        parts = self._flat.split([piece.numel() for piece in self._pieces])
        return [part.view(piece.shape) for part, piece in zip(parts, self._pieces, strict=True)]

    def parameters(self) -> list[Tensor]:
        return [member.param for member in self._members]


def _dense(grad: Tensor) -> Tensor:
    return grad.to_dense() if grad.is_sparse else local_tensor(grad)
