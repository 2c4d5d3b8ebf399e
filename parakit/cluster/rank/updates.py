"""Notices changes of which no optimizer tells: `p -= lr * p.grad`, and clipped or scaled gradients."""

from __future__ import annotations

import functools
import gc
import weakref
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.tensors.compat import steps

_SAMPLE_SIZE = 256
_SOUGHT = (Tensor, torch.optim.Optimizer)
_PLAIN = (Tensor, nn.Parameter, DTensor)


class _Mark(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    values: Tensor | None  # A write through `.data` leaves the version as it is.
    has_gradient: bool


class HandUpdates:
    """Compares trained tensors from one backward pass to the next, and counts what changed in a cell.

    `update` counts the stretches in which any tensor changed; `updated` and `left_out` count, in those, the
    tensors that did and the ones that had a gradient but did not.
    """

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._marks: list[_Mark] = []
        self._passes = 0
        self._let_go_before_swaps()

    def begin(self) -> None:
        self._passes = 0
        self._mark(self._watched())

    def after_backward(self) -> None:
        if self._counts["step"]:
            return
        self.count()
        self._passes += 1
        # A search takes milliseconds, so a long loop gets one only at passes 1, 2, 4, 8 and so on.
        self._mark(_without_optimizer() if self._passes.bit_count() == 1 else self._watched())

    def forget(self) -> None:
        """An optimizer has stepped. The cell is judged by that, and its further steps cost nothing here."""
        self._marks = []
        for name in ("update", "updated", "left_out"):
            self._counts.pop(name, None)

    def count(self) -> None:
        updated = left_out = 0
        for mark in self._marks:
            if (tensor := mark.tensor()) is None:
                continue
            if steps.version_of(tensor) != mark.version or _changed(mark.values, _sample(tensor)):
                updated += 1
            elif mark.has_gradient:
                left_out += 1
        if updated:
            self._counts.update(update=1, updated=updated, left_out=left_out)

    def _let_go_before_swaps(self) -> None:
        """`model.to(dtype)` swaps DTensors, and torch refuses to swap a tensor that has a weak reference."""
        swap = torch.utils.swap_tensors

        @functools.wraps(swap)
        def swap_unwatched(*args: Any, **kwargs: Any) -> None:
            self._marks, self._passes = [], 0
            swap(*args, **kwargs)

        torch.utils.swap_tensors = swap_unwatched

    def _watched(self) -> list[Tensor]:
        return [tensor for mark in self._marks if (tensor := mark.tensor()) is not None]

    def _mark(self, tensors: list[Tensor]) -> None:
        self._marks = [
            _Mark(weakref.ref(each), steps.version_of(each), _sample(each), _is_nonzero(_gradient(each)))
            for each in tensors
        ]


class GradientEdits:
    """Counts how often the optimizers' gradients were changed since the last backward pass."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._marks: dict[int, tuple[int, int] | None] = {}
        add_group = torch.optim.Optimizer.add_param_group

        @functools.wraps(add_group)
        def add_watched(optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
            add_group(optimizer, param_group)
            self._optimizers.add(optimizer)

        torch.optim.Optimizer.add_param_group = add_watched  # type: ignore[method-assign, assignment]

    def mark(self) -> None:
        self._marks = self._gradients()

    def counts(self) -> dict[str, int]:
        """The fewest and the most edits of one gradient, which do not depend on how many a rank holds."""
        edits, gradients = [], self._gradients()
        for key, before in self._marks.items():
            if now := gradients.get(key):
                edits.append(now[1] - before[1] if before and before[0] == now[0] else 1)
        return {"fewest_edits": min(edits, default=0), "most_edits": max(edits, default=0)}

    def _gradients(self) -> dict[int, tuple[int, int] | None]:
        """The identity and version of each parameter's gradient."""
        return {
            id(param): None if (grad := _gradient(param)) is None else (id(grad), steps.version_of(grad))
            for optimizer in list(self._optimizers)
            for group in optimizer.param_groups
            for param in group["params"]
        }


def _without_optimizer() -> list[Tensor]:
    """The tensors of this process that have a gradient and belong to no optimizer."""
    everything = [each for each in gc.get_objects() if issubclass(type(each), _SOUGHT)]
    owned = {
        id(param)
        for each in everything
        if isinstance(each, torch.optim.Optimizer)
        for group in vars(each).get("param_groups", ())
        for param in group["params"]
    }
    tensors = [each for each in everything if type(each) in _PLAIN and id(each) not in owned]
    return [each for each in tensors if _gradient(each) is not None]


def _gradient(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def _is_nonzero(tensor: Tensor | None) -> bool:
    sample = _sample(tensor)
    return sample is not None and any(sample.tolist())


@torch.no_grad()
def _sample(tensor: Tensor | None) -> Tensor | None:
    """A host copy of evenly spaced elements of what this rank holds, if they can be read."""
    with suppress(RuntimeError):  # Such as after a CUDA error. Looking on must not end the rank.
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if local is not None and steps.is_readable(local) and not steps.is_tracing():
            spaced = local.reshape(-1)[:: local.numel() // _SAMPLE_SIZE | 1]
            return spaced.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return None


def _changed(before: Tensor | None, now: Tensor | None) -> bool:
    if before is None or now is None:
        return False
    return not torch.equal(before.view(torch.uint8), now.view(torch.uint8))  # By bits, for NaN's sake.
