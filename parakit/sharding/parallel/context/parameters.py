"""Hands parameters their gradients in the form whose mean over the context axis is the true one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.hooks import unserializable_hook

from parakit.sharding.parallel.activations.gradients import CONTEXT_HOOK
from parakit.sharding.parallel.activations.layouts import Terms, bare
from parakit.sharding.parallel.activations.tensor import ContextTensor, SplitTensor, layout_along
from parakit.sharding.plan.resolved import Placed
from parakit.tensors.compat import subclasses
from parakit.tensors.compat.autograd import will_accumulate


def take_terms(members: list[Placed], group: str) -> None:
    """From now on these parameters take this rank's term of a sum, which the data axes add up anyway.

    Any other tensor, such as a parameter outside the plan, gets the sum itself by an all-reduce.
    """
    for placed in members:
        param = placed.current()
        is_hooked = isinstance(subclasses.gradient_hook(param, CONTEXT_HOOK), _TakeTerm)
        if param.requires_grad and not is_hooked and not isinstance(param, DTensor):
            hook = unserializable_hook(_TakeTerm(param, group))
            subclasses.replace_gradient_hook(param, CONTEXT_HOOK, hook)


def taking_terms(
    members: list[Placed], group: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the forward of an FSDP unit, whose gathered parameters are other tensors than the stored ones."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        take_terms(members, group)
    return forward(*args, **kwargs)


class _TakeTerm:
    def __init__(self, param: Tensor, group: str) -> None:
        self._param, self._group = param, group

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if not isinstance(grad, SplitTensor):
            return None
        layout = layout_along(grad, ContextTensor)
        is_averaged = not torch.is_grad_enabled() and will_accumulate(self._param)
        if isinstance(layout, Terms) and layout.peers.name == self._group and is_averaged:
            return bare(grad.local) * layout.peers.size
        return grad.full_tensor()
