"""Checks that the ranks of an FSDP model have used the same parameters."""

from __future__ import annotations

import numpy as np
import torch
import torch.distributed as dist

from parakit.errors import ShardingError
from parakit.tensors import recovery
from parakit.tensors.compat.autograd import after_backward, in_backward
from parakit.tensors.groups import gather_values, host_group


class Usage:
    """Collectives pair up by their order. So if two ranks take different branches of one shape, such as two
    experts, the gradients of one are added to those of the other, with no error. This raises one.
    """

    def __init__(self, group: dist.ProcessGroup, names: list[str]) -> None:
        self._group, self._names = host_group(group), names
        self.reset_after_fault()
        recovery.register(self)

    def reset_after_fault(self) -> None:
        self._in_order: list[int] = []
        self._in_any_order: set[int] = set()
        self._is_queued = False

    @torch.compiler.disable
    def start(self, *_: object) -> None:
        """A forward pre-hook. If the last backward pass failed, its check never ran."""
        if self._is_queued and not in_backward():
            self.reset_after_fault()

    def note_call(self, index: int) -> None:
        """To be called when a unit runs."""
        if torch.is_grad_enabled():
            self._in_order.append(index)

    def note_gradient(self, index: int) -> None:
        """To be called during a backward pass."""
        self._in_any_order.add(index)
        if not self._is_queued:
            self._is_queued = True
            after_backward(self._compare)

    def _compare(self) -> None:
        used = (*self._in_order, -1, *sorted(self._in_any_order))
        self.reset_after_fault()
        extremes = np.array([1, -1]) * (hash(used) >> 1)
        dist.all_reduce(torch.from_numpy(extremes), dist.ReduceOp.MAX, group=self._group)
        if extremes[0] == -extremes[1]:
            return
        everyone = [set(theirs) for theirs in gather_values(used, self._group)]
        odd = [
            repr(self._names[index]) for index in sorted(set.union(*everyone) - set.intersection(*everyone))
        ]
        problem = (
            f"Only some ranks used {', '.join(odd[:6])}"
            if odd
            else "The ranks ran modules in different orders"
        )
        raise ShardingError(
            f"{problem}, so this step's gradients are mixed up: clear them with zero_grad(). Have every "
            "rank call the same modules in the same order, with an empty batch where it has nothing for "
            "one."
        )
