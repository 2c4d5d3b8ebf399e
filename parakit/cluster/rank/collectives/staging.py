"""Copies of the tensors that a backend cannot take as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def leaves(nested: Sequence[Any]) -> list[Tensor]:
    """The tensors in lists and tuples."""
    found = []
    for each in nested:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += leaves(each)
    return found


class Staging:
    """The arguments of a collective, with every tensor dense and, unless `on_device`, in host memory.

    So each collective that gloo has for the CPU also works for ranks that share a GPU. And ranks whose
    tensors have different strides still pair the right elements.
    """

    def __init__(self, arguments: tuple[Any, ...], written: list[Tensor], *, on_device: bool = False) -> None:
        self._copies: dict[int, Tensor] = {}
        self._written, self._on_device = written, on_device
        self.arguments: Sequence[Any] = arguments
        if not all(map(self._suits, leaves(arguments))):
            self.arguments = [self._stage(argument) for argument in arguments]

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def copy_back(self) -> None:
        for tensor in self._written if self._copies else ():
            if id(tensor) in self._copies:
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(self._copies[id(tensor)])
                if tensor.is_cuda and not self._on_device:
                    torch.cuda.current_stream(tensor.device).synchronize()

    def _suits(self, tensor: Tensor) -> bool:
        return (tensor.is_cpu or self._on_device) and (tensor.is_sparse or tensor.is_contiguous())

    def _stage(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._stage(each) for each in value]
        if not isinstance(value, Tensor) or self._suits(value):
            return value
        if id(value) not in self._copies:
            copy = value.detach() if self._on_device else value.detach().cpu()
            self._copies[id(value)] = copy if copy.is_sparse else copy.contiguous()
        return self._copies[id(value)]
