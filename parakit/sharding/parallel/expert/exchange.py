"""The all-to-alls that carry tokens to experts and back, with their gradients."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_ALIGNMENT = 16  # Bytes. Every dtype can start at a multiple of it.


def send_rows(
    group: dist.ProcessGroup, sent: list[int], received: list[int], *tensors: Tensor
) -> list[Tensor]:
    """Cuts each tensor into `sent` rows for each rank, and joins the rows that arrive."""
    return list(_Rows.apply(group, sent, received, *tensors))


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: dist.ProcessGroup, sent: list[int], received: list[int], *tensors: Tensor
    ) -> Any:
        ctx.back = (group, received, sent)
        arrived = [x.new_empty(sum(received), *x.shape[1:]) for x in tensors]
        works: list[Any] = [
            dist.all_to_all_single(out, x.contiguous(), received, sent, group=group, async_op=True)
            for out, x in zip(arrived, tensors, strict=True)
        ]
        for work in filter(None, works):
            work.wait()
        needed = ctx.needs_input_grad[3:]
        ctx.mark_non_differentiable(*(x for x, needs in zip(arrived, needed, strict=True) if not needs))
        return tuple(arrived)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        needed = ctx.needs_input_grad[3:]
        returned = iter(_Rows.apply(*ctx.back, *itertools.compress(grads, needed)))
        return None, None, None, *(next(returned) if needs else None for needs in needed)


class Form(NamedTuple):
    """What a rank must know of a tensor to receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> Form:
        return Form(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def room(self) -> int:
        return -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT


Forms = Sequence[Sequence[Form]]  # For each rank.


def send_tensors(
    group: dist.ProcessGroup, thread: Tensor, sent: Sequence[Sequence[Tensor]], expected: Forms
) -> tuple[Tensor, list[list[Tensor]]]:
    """Sends any tensors to each rank in one all-to-all. Returns the next `thread`, and what each has sent.

    `thread` is a number that passes through every exchange and ends in the result. So the backward pass of
    every rank makes all of them, in one order, even where the rank had nothing to send or to receive.
    """
    forms = [[Form.of(x) for x in theirs] for theirs in sent]
    thread, *flat = _Tensors.apply(group, forms, expected, thread, *itertools.chain(*sent))
    arrived = iter(flat)
    return thread, [[next(arrived) for _ in theirs] for theirs in expected]


class _Tensors(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, group: dist.ProcessGroup, sent: Forms, expected: Forms, thread: Tensor, *xs: Tensor
    ) -> Any:
        ctx.group, ctx.sent, ctx.expected = group, sent, expected
        arrived = _as_bytes(group, thread.device, xs, sent, expected)
        forms = itertools.chain(*expected)
        ctx.mark_non_differentiable(
            *(x for x, form in zip(arrived, forms, strict=True) if not form.requires_grad)
        )
        return thread.clone(), *arrived

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, thread: Tensor, *grads: Tensor) -> Any:
        sent, expected = (
            [[f for f in fs if f.requires_grad] for fs in each] for each in (ctx.expected, ctx.sent)
        )
        wanted = [
            g for g, form in zip(grads, itertools.chain(*ctx.expected), strict=True) if form.requires_grad
        ]
        back = iter(_as_bytes(ctx.group, thread.device, wanted, sent, expected))
        return (
            None,
            None,
            None,
            thread,
            *(next(back) if f.requires_grad else None for f in itertools.chain(*ctx.sent)),
        )


def _as_bytes(
    group: dist.ProcessGroup, device: torch.device, tensors: Sequence[Tensor], sent: Forms, expected: Forms
) -> list[Tensor]:
    sizes = [[sum(form.room for form in theirs) for theirs in each] for each in (sent, expected)]
    outgoing, incoming = (torch.empty(sum(each), dtype=torch.uint8, device=device) for each in sizes)
    for place, tensor in zip(_places(outgoing, sent), tensors, strict=True):
        place.copy_(tensor)
    dist.all_to_all_single(incoming, outgoing, sizes[1], sizes[0], group=group)
    return [place.clone() for place in _places(incoming, expected)]  # Their users may write to them.


def _places(buffer: Tensor, forms: Forms) -> list[Tensor]:
    flat = list(itertools.chain(*forms))
    starts = itertools.accumulate((form.room for form in flat), initial=0)
    return [
        buffer[at : at + f.nbytes].view(f.dtype).view(f.shape) for at, f in zip(starts, flat, strict=False)
    ]
