"""Follows a trial's tensors from operation to operation, to find what their values would not show."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from parakit.tensors.compat.autograd import is_reentrant_checkpoint

Strays = list[weakref.ref[Tensor]]

# These take only a dtype and a device from a tensor: the first from their argument, the rest from `self`.
_CASTS = frozenset({"to", "type_as"})
_FACTORIES = frozenset({"new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"})
_READS = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
    | {"__array__", "__bool__", "__float__", "__index__", "__int__"}
)


class Tracer(TorchFunctionMode):
    """Knows which tensors come from a trial's noise, and which of those from one rank's share of it.

    `made` collects the former, weakly. `needs_all` tells of an operation that must not get a share.
    """

    def __init__(self, made: Strays) -> None:
        super().__init__()
        self._made, self._is_split = made, WeakIdKeyDictionary()
        self._is_paused = self.needs_all = False

    def start_from(self, noise: Tensor, is_split: bool) -> Tensor:
        """Follows what becomes of a layer's output."""
        self._is_split[noise] = is_split
        self._made.append(weakref.ref(noise))
        return noise

    def is_split(self, tensor: Tensor) -> bool:
        return self._is_split.get(tensor, False)

    def split_survivors(self, is_harmless: Callable[[Tensor], bool]) -> bool:
        """Whether anything still holds a tensor that comes from a share."""
        return _even_after_collecting(
            lambda: any(split and not is_harmless(tensor) for tensor, split in list(self._is_split.items()))
        )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the trial's own operations."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if self._is_paused or name in _FACTORIES:
            return result
        operands = list(_tensors(args[:1] if name in _CASTS else (args, list((kwargs or {}).values()))))
        if not any(operand in self._is_split for operand in operands):
            return result
        split = [operand for operand in operands if self.is_split(operand)]
        outputs = list(_tensors(args[0] if name == "__setitem__" else result))
        if split:
            self.needs_all |= name in _READS or _hides_gradient(split, operands, outputs)
        for output in outputs:
            if not any(output is operand for operand in operands[1:]):
                self._is_split[output] = bool(split)
            if not any(output is operand for operand in operands):
                self._made.append(weakref.ref(output))
        return result


def any_survive(strays: Strays) -> bool:
    """Whether anything still holds one of these tensors."""
    return _even_after_collecting(lambda: any(stray() is not None for stray in strays))


def _hides_gradient(split: list[Tensor], operands: list[Tensor], outputs: list[Tensor]) -> bool:
    """A shared value's gradient is summed where it meets the split activations in the graph. A mask of
    them, or a detached copy, is not in the graph.
    """
    if not torch.is_grad_enabled() or not any(output.is_floating_point() for output in outputs):
        return False
    if any(is_reentrant_checkpoint(operand.grad_fn) for operand in split):
        return True
    shared = [x for x in operands if x.is_floating_point() and not any(x is other for other in split)]
    return bool(shared) and not any(operand.requires_grad for operand in split)


def _even_after_collecting(question: Callable[[], bool]) -> bool:
    if not question():
        return False
    gc.collect()
    return question()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for entry in value:
            yield from _tensors(entry)
