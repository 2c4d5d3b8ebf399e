"""Puts off the weight gradients of linear layers, with which a zero-bubble schedule fills its gaps.

All other gradients come in the backward pass itself, so no kind of layer can be missed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.sharding.parallel.activations.edges import whole
from parakit.sharding.parallel.activations.tensor import SplitTensor

Deferred = list[tuple[Tensor, Tensor, Tensor]]  # A weight, its layer's input, and its output's gradient.

# Not one for each thread: autograd has threads of its own.
_QUEUES: list[Deferred] = []


@contextmanager
def deferring(queue: Deferred) -> Iterator[None]:
    """Around a forward pass and around its backward pass, which fills the queue."""
    _QUEUES.append(queue)
    try:
        yield
    finally:
        _QUEUES.pop()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    if (
        torch.compiler.is_compiling()
        or not _QUEUES
        or not torch.is_grad_enabled()
        or not weight.requires_grad
    ):
        return F.linear(x, weight, bias)
    is_split = any(isinstance(each, SplitTensor | DTensor) for each in (x, weight, bias))
    if is_split or not x.requires_grad or x.is_nested or not x.is_floating_point():
        return F.linear(x, weight, bias)
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _Linear.apply(x, bias, [weight])  # In a list, autograd does not see it.


def make_deferrable(module: nn.Module) -> None:
    """Has a plain linear layer use `linear`."""
    if type(module).forward is nn.Linear.forward and "forward" not in vars(module):
        module.forward = MethodType(_forward, module)


def _forward(self: Any, input: Tensor) -> Tensor:
    weight = self.weight
    return (linear if weight.is_leaf else F.linear)(input, weight, self.bias)


def catch_up(queue: Deferred) -> None:
    """Adds the gradients that were put off. One backward pass makes each as it gets to it."""
    roots = [_Product.apply(*entry) for entry in queue]
    queue.clear()
    if roots:
        torch.autograd.backward(roots, roots)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weights: list[Tensor]) -> Tensor:
        ctx.weight = weights[0]
        ctx.save_for_backward(x)
        return F.linear(x, ctx.weight, bias).detach()  # A view could not be written in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x,), weight, grad = ctx.saved_tensors, ctx.weight, whole(grad)
        if torch.is_grad_enabled() or not _QUEUES:
            raise RuntimeError(
                "A zero-bubble schedule has no second derivatives. Use 'interleaved' or '1f1b'."
            )
        ctx.weight = None
        _QUEUES[-1].append((weight, x.detach(), grad))
        return grad @ weight, grad.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(x, grad)
        return grad.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        x, grad = ctx.saved_tensors
        return grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1]), None, None
