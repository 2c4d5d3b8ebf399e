"""Rules for views. Each returns a Share on the same memory, a Cut under which it could, or None."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from parakit.sharding.parallel.activations.layouts import Cut
from parakit.sharding.parallel.activations.share import Share
from parakit.tensors.compat.subclasses import Operation

aten = torch.ops.aten


def reshaped_cut(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    """The cut of the same elements in another shape, if they are still dealt out along one dim."""
    outer = math.prod(old[: cut.dim]) * cut.repeats
    inner = old[cut.dim] // (cut.repeats * cut.period) * math.prod(old[cut.dim + 1 :])
    for dim in reversed(range(len(new))):
        before = math.prod(new[:dim])
        if inner % math.prod(new[dim + 1 :]) != 0:
            return None
        if outer % before == 0:
            return cut.at(dim, outer // before)
    return None


def _view(x: Share, size: Sequence[int]) -> Share | Cut | None:
    count, known = math.prod(x.shape), math.prod(n for n in size if n != -1)
    shape = tuple(count // known if n == -1 and known > 0 else n for n in size)
    if math.prod(shape) != count or min(shape, default=0) < 1:
        return None
    if (strides := _view_strides(x, shape)) is None:
        return None
    if (cut := reshaped_cut(x.layout, x.shape, shape)) is None:
        return _cut_for(x, shape)
    return Share(x.local.view(_local_shape(cut, shape)), cut, shape, strides, x.offset)


def _cut_for(x: Share, shape: tuple[int, ...]) -> Cut | None:
    """A cut that lets a view through, such as by the heads in (3, heads, width)."""
    old = x.layout
    for dim, size in enumerate(shape):
        if size % old.peers.size == 0:
            cut = reshaped_cut(Cut(old.peers, dim, ((1,) * old.peers.size,)), shape, x.shape)
            if cut is not None and cut.dim == old.dim:
                return cut
    return None


def _view_strides(x: Share, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    runs: list[list[int]] = []  # Evenly spaced elements, innermost first: how many, and how far apart.
    for size, stride in zip(reversed(x.shape), reversed(x.strides), strict=True):
        if size == 1:
            continue
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    strides, left, step = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, step = runs.pop(0)
        if left % size != 0:
            return None
        strides.append(step)
        left, step = left // size, step * size
    return tuple(reversed(strides))


def _local_shape(cut: Cut, shape: Sequence[int]) -> list[int]:
    return [cut.local_size(size) if dim == cut.dim else size for dim, size in enumerate(shape)]


def _with_dims(x: Share, local: torch.Tensor, dims: list[int], shift: int = 0) -> Share:
    """Keeps these dims, in this order."""
    shape, strides = tuple(x.shape[d] for d in dims), tuple(x.strides[d] for d in dims)
    return Share(local, x.layout.at(dims.index(x.layout.dim)), shape, strides, x.offset + shift)


def _permute(x: Share, dims: Sequence[int]) -> Share:
    return _with_dims(x, x.local.permute(*dims), [dim % x.ndim for dim in dims])


def _transpose(x: Share, first: int, second: int) -> Share:
    local, dims = x.local.transpose(first, second), list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _with_dims(x, local, dims)


def _t(x: Share) -> Share:
    return _with_dims(x, x.local.t(), list(reversed(range(x.ndim))))


def _unsqueeze(x: Share, dim: int) -> Share:
    local, cut, dim = x.local.unsqueeze(dim), x.layout, dim % (x.ndim + 1)
    stride = x.shape[dim] * x.strides[dim] if dim < x.ndim else 1
    shape, strides = (*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], stride, *x.strides[dim:])
    return Share(local, cut.at(cut.dim + (dim <= cut.dim)), shape, strides, x.offset)


def _squeeze(x: Share, dim: int | Sequence[int] | None = None) -> Share | None:
    asked = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    gone = [d % x.ndim for d in asked if x.shape[d] == 1]  # A dim of the share may be 1 by chance.
    if x.layout.dim in gone:
        return None
    return _with_dims(x, x.local.squeeze(gone), [d for d in range(x.ndim) if d not in gone])


def _expand(x: Share, size: Sequence[int], *, implicit: bool = False) -> Share | None:
    added = len(size) - x.ndim
    if added < 0 or size[x.layout.dim + added] not in (-1, x.shape[x.layout.dim]):
        return None
    cut, old = x.layout.at(x.layout.dim + added), (*[1] * added, *x.shape)
    local = x.local.expand([-1 if dim == cut.dim else n for dim, n in enumerate(size)])
    shape = tuple(was if n == -1 else n for was, n in zip(old, size, strict=True))
    steps = zip(old, shape, (*[0] * added, *x.strides), strict=True)
    return Share(local, cut, shape, tuple(step if was == n else 0 for was, n, step in steps), x.offset)


def _select(x: Share, dim: int, index: int) -> Share | None:
    if dim % x.ndim == x.layout.dim:
        return None
    local, dim = x.local.select(dim, index), dim % x.ndim
    shift = (index + x.shape[dim] if index < 0 else index) * x.strides[dim]
    return _with_dims(x, local, [d for d in range(x.ndim) if d != dim], shift)


def _unbind(x: Share, dim: int = 0) -> list[Any] | None:
    return None if dim % x.ndim == x.layout.dim else [_select(x, dim, i) for i in range(x.shape[dim])]


def bounds(size: int, start: int | None, end: int | None) -> tuple[int, int]:
    """Those of a slice, within a dim. Unlike `slice.indices`, it leaves symbolic sizes symbolic."""
    start = 0 if start is None else max(start + size, 0) if start < 0 else min(start, size)
    end = size if end is None or end >= 2**63 - 1 else end + size if end < 0 else min(end, size)
    return start, max(start, end)


def _slice(
    x: Share, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Share | Cut | None:
    size, cut, dim = x.shape[dim], x.layout, dim % x.ndim
    low, high = bounds(size, start, end)
    if dim != cut.dim:
        local = aten.slice.Tensor(x.local, dim, start, end, step)
        return _stretch(x, local, cut, dim, low, local.shape[dim], step)
    if step == 1 and cut.peers.splits_sequence:
        return _positions(x, low, high)
    if step == 1:
        found = _split_with_sizes(x, [low, high - low, size - high], dim)
        return found[1] if isinstance(found, list) else found
    if not takes_from_each_unit(cut, size, low, high, step):
        return None
    return _stretch(x, aten.slice.Tensor(x.local, dim, low, None, step), cut, dim, low, size // step, step)


def _positions(x: Share, low: int, high: int) -> Share:
    """Some of a sequence, such as all but its last position, or a cache's window. Any uneven cut serves."""
    dim = x.layout.dim
    cut, skipped = x.layout.within(x.shape[dim], low, high) if high > low else (x.layout, 0)
    local = aten.slice.Tensor(x.local, dim, skipped, skipped + cut.local_size(high - low))
    return _stretch(x, local, cut, dim, low, high - low)


def takes_from_each_unit(cut: Cut, size: int, low: int, high: int, step: int) -> bool:
    """Whether a slice such as [1::2] does the same to every rank's share."""
    return low < step and high == size and size % (cut.repeats * cut.period * step) == 0


def _stretch(x: Share, local: torch.Tensor, cut: Cut, dim: int, low: int, size: int, step: int = 1) -> Share:
    shape = (*x.shape[:dim], size, *x.shape[dim + 1 :])
    strides = (*x.strides[:dim], x.strides[dim] * step, *x.strides[dim + 1 :])
    return Share(local, cut, shape, strides, x.offset + low * x.strides[dim])


def _split(x: Share, split_size: int, dim: int = 0) -> list[Share] | Cut | None:
    if split_size < 1:
        return None
    count, rest = x.shape[dim] // split_size, x.shape[dim] % split_size
    return _split_with_sizes(x, [split_size] * int(count) + ([rest] if rest != 0 else []), dim)


def _split_with_sizes(x: Share, sizes: Sequence[int], dim: int = 0) -> list[Share] | Cut | None:
    total, cut, dim = x.shape[dim], x.layout, dim % x.ndim
    if sum(sizes) != total or min(sizes) < 0:
        return None
    starts = list(itertools.accumulate(sizes, initial=0))
    cuts, local_sizes = [cut] * len(sizes), list(sizes)
    if dim == cut.dim and all(size != total for size in sizes):
        parts = cut.spelled_out(total)
        edges = list(itertools.accumulate(map(sum, parts), initial=0))
        if any(start not in edges for start in starts):
            return Cut.chunks(cut.peers, dim, sizes)
        stretches = [parts[edges.index(low) : edges.index(high)] for low, high in itertools.pairwise(starts)]
        cuts = [Cut.of(cut.peers, dim, stretch) if stretch else cut for stretch in stretches]
    if dim == cut.dim:
        local_sizes = [own.local_size(size) for own, size in zip(cuts, sizes, strict=True)]
    pieces = zip(x.local.split_with_sizes(local_sizes, dim), cuts, starts, sizes, strict=False)
    return [_stretch(x, local, own, dim, start, size) for local, own, start, size in pieces]


def _view_as_complex(x: Share) -> Share | None:
    *steps, last = x.strides
    if x.layout.dim == x.ndim - 1 or last != 1 or any(step % 2 for step in steps):
        return None
    strides = tuple(step // 2 for step in steps)
    return Share(torch.view_as_complex(x.local), x.layout, x.shape[:-1], strides, x.offset // 2)


def _view_as_real(x: Share) -> Share:
    strides = (*(2 * step for step in x.strides), 1)
    return Share(torch.view_as_real(x.local), x.layout, (*x.shape, 2), strides, 2 * x.offset)


def rearranged_term(operation: Operation, x: Share, args: Sequence[Any]) -> Share | None:
    """A weight's gradient passes such views on its way, and stays a term for the data axes to add up."""
    if operation not in _REARRANGING or not x.layout.peers.is_outer:
        return None
    local = operation(x.local, *args)
    return Share(local, x.layout, tuple(local.shape), local.stride(), x.offset)


_REARRANGING = {
    *(aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.transpose.int, aten.t.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
}
VIEW_RULES: dict[Operation, Callable[..., Any]] = {
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: _t,
    aten.unsqueeze.default: _unsqueeze,
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
    aten.expand.default: _expand,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.view_as_complex.default: _view_as_complex,
    aten.view_as_real.default: _view_as_real,
}
