"""Splits what enters a block along the sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from parakit.sharding.parallel.activations.tensor import ContextTensor, SplitTensor, in_layout, layout_along
from parakit.sharding.parallel.context.rows import Groups, sequence_cut


class SplitInputs:
    """Wraps a block's forward. Its first float tensor gets one fixed layout, whatever came before: after a
    gather the split starts again, and a block that is recomputed runs as it did the first time.

    With `splits_masks`, so do attention masks. Each block turns those into floats and saves them.
    """

    def __init__(self, groups: Groups, dim: int, *, splits_masks: bool) -> None:
        self._groups, self._dim = tuple(groups), dim
        self._splits_masks = splits_masks and groups.context is not None

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        found = [index for index, x in enumerate(given) if _is_dense(x) and x.is_floating_point()]
        if not found or given[found[0]].ndim not in (2, 3):
            return forward(*args, **kwargs)
        split, hidden = list(given), given[found[0]]
        split[found[0]] = _split(hidden, self._dim, *self._groups)
        if self._splits_masks and hidden.ndim == 3:
            for index, x in enumerate(given):
                if _is_dense(x) and _is_mask(x, hidden.shape[self._dim]):
                    split[index] = _split(x, 2, *self._groups[:2], None)
        output = forward(*split[: len(args)], **dict(zip(kwargs, split[len(args) :], strict=True)))
        for original, copy in zip(given, split, strict=True):
            if _is_dense(copy):
                _finish(original, copy)
        return output


def without_fast_path(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps nn.MultiheadAttention, which in evaluation is else one operation that needs all positions."""
    if torch.compiler.is_compiling() or not torch.backends.mha.get_fastpath_enabled():
        return forward(*args, **kwargs)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        return forward(*args, **kwargs)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def _is_dense(x: Any) -> bool:
    return (
        isinstance(x, Tensor) and not isinstance(x, DTensor) and x.layout == torch.strided and not x.is_nested
    )


def _is_mask(x: Tensor, length: int) -> bool:
    return x.ndim == 4 and not x.requires_grad and x.shape[2] == length and x.shape[3] == length


@torch.compiler.allow_in_graph
def _split(x: Tensor, dim: int, *names: str | None) -> Tensor:
    groups, positions = Groups(*names), list(x.shape[:-1])
    outer = sequence_cut(groups.peers("context"), positions, dim)
    if outer is not None:
        positions[outer.dim] = outer.local_size(positions[outer.dim])
    inner = sequence_cut(groups.peers("sequence"), positions, dim)
    if x.numel() == 0:
        return x
    if outer is None:
        is_done = inner is None or layout_along(x, SplitTensor) == inner
        return x if is_done else in_layout(x, inner)
    if not isinstance(x, ContextTensor) or x.share().layout != outer:
        return in_layout(x, outer, inner)
    is_done = inner is None or layout_along(x.local, SplitTensor) == inner
    return x if is_done else in_layout(x, outer, inner)


@torch.compiler.allow_in_graph
def _finish(original: Tensor, split: Tensor) -> None:
    if isinstance(split, SplitTensor):
        split.forget()  # What is kept for recomputing the block must not keep its gathered input.
        if split is not original and split.writes:
            original.copy_(split)  # The block wrote to its input, and its caller may rely on that.
