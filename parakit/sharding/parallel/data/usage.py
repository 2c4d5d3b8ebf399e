"""Checks that ranks which reduce gradients together have used the same parameters."""

from __future__ import annotations

import torch

from parakit.errors import ShardingError
from parakit.sharding.parallel.collectives import Axis
from parakit.tensors import recovery
from parakit.tensors.compat.autograd import after_backward, in_backward
from parakit.tensors.groups import default_device, gather_values


class Usage:
    """Collectives pair up by their order. So if two ranks take different branches of one shape, such as two
    experts, the gradients of one are added to those of the other, with no error. This raises one.
    """

    def __init__(self, axis: Axis, names: list[str]) -> None:
        self._axis, self._names = axis, names
        self.reset_after_fault()
        recovery.register(self)

    def reset_after_fault(self) -> None:
        self._in_order: list[int] = []
        self._in_any_order: set[int] = set()
        self._is_queued = False

    def start(self, *_: object) -> None:
        """A forward pre-hook. If the last backward pass failed, its check never ran."""
        if self._is_queued and not in_backward():
            self.reset_after_fault()

    def note_call(self, index: int, *_: object) -> None:
        """A forward pre-hook for a unit."""
        if torch.is_grad_enabled():
            self._in_order.append(index)

    def note_gradient(self, index: int, has_own_collective: bool) -> None:
        """To be called during a backward pass."""
        (self._in_order.append if has_own_collective else self._in_any_order.add)(index)
        if not self._is_queued:
            self._is_queued = True
            after_backward(self._compare)

    def _compare(self) -> None:
        used = (*self._in_order, -1, *sorted(self._in_any_order))
        self.reset_after_fault()
        if len(set(self._axis.stacked(torch.tensor(hash(used), device=default_device())).tolist())) == 1:
            return
        everyone = [set(theirs) for theirs in gather_values(used, self._axis.group)]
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
