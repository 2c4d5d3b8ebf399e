"""A number that runs through autograd from a module's inputs to its outputs, and carries no value.

All that is on it is in the backward pass of every rank, whatever the rank's own tokens went through.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parakit.tensors.groups import default_device
from parakit.tensors.nested import apply_to_tensors, tensors_in


def start(inputs: Any, has_trained_parameters: bool) -> Tensor:
    """It follows from the inputs, since a backward pass may be asked for their gradients alone."""
    sources = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    thread = torch.zeros((), device=default_device())
    if not torch.is_grad_enabled() or not (sources or has_trained_parameters):
        return thread
    return _Start.apply(thread.requires_grad_(), *sources)


def hang_on(thread: Tensor, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The next thread, and the tensors. Those that then go unused get a gradient of zero."""
    if not thread.requires_grad:
        return thread, tensors
    thread, *hung = _Together.apply(thread, *(tensor for tensor in tensors if tensor.requires_grad))
    remaining = iter(hung)
    return thread, [next(remaining) if tensor.requires_grad else tensor for tensor in tensors]


@torch.compiler.disable
def tie_off(thread: Tensor, output: Any) -> Any:
    """The output, with the thread behind each of its float tensors."""
    if not thread.requires_grad:
        return output
    return apply_to_tensors(lambda x: _Tie.apply(x, thread) if x.is_floating_point() else x, output)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, thread: Tensor, *sources: Tensor) -> Tensor:
        return thread.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, thread: Tensor) -> Tensor:
        # Under recompute, every rank then runs again up to here, and does so before any exchange's backward.
        ctx.save_for_backward(thread)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.zeros_like(ctx.saved_tensors[0])
