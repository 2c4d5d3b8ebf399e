"""A plain tensor that meets split ones may get a split gradient. Hooks make that whole, once all is in."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from parakit.sharding.parallel.activations.layouts import Spread
from parakit.tensors.compat import subclasses

CONTEXT_HOOK = "parakit.context"
# The steps by which a model usually gets from a parameter to what it computes with, as in `1 + weight.T`.
_STEPS = "T Transpose Permute View UnsafeView Unsqueeze Squeeze Expand Slice ToCopy Clone Add"
_PREPARING = {f"{name}Backward{variant}" for name in _STEPS.split() for variant in range(3)}
_MOST_STEPS = 8


def keep_gradient_plain(x: Tensor, *, is_outer: bool = False) -> None:
    """Along a tensor axis, or with `is_outer` along a context axis."""
    if not x.requires_grad:
        return
    if not is_outer:
        if not isinstance(x, Spread):
            subclasses.hook_gradient(x, "parakit", _whole_along_tensor_axis)
        return
    # A gradient may stay split on its way to a parameter, whose own hook then needs no collective.
    for tensor in () if _is_outer(x) else _sources(x):
        if not _is_outer(tensor):
            subclasses.hook_gradient(tensor, CONTEXT_HOOK, _whole)


def _is_outer(x: Tensor | None) -> bool:
    return isinstance(x, Spread) and x.is_outer


def _sources(x: Tensor) -> list[Tensor]:
    """The leaves from which a tensor was merely prepared, or else that tensor."""
    nodes: list[Any] = [x.grad_fn]
    found = []
    for steps, node in enumerate(nodes):
        if hasattr(node, "variable"):
            found.append(node.variable)
        elif type(node).__name__ in _PREPARING and steps < _MOST_STEPS:
            nodes += [source for source, _ in node.next_functions if source is not None]
        else:
            return [x]
    return found


@unserializable_hook
def _whole_along_tensor_axis(grad: Tensor | None) -> Tensor | None:
    """Whether this hook is set may differ along a context axis, so it must not communicate along that."""
    return None if _is_outer(grad) else _whole(grad)


@unserializable_hook
def _whole(grad: Tensor | None) -> Tensor | None:
    return grad.full_tensor() if isinstance(grad, Spread) else None
