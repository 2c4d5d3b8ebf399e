"""What one rank holds of an activation, with the shape and strides that the whole would have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from parakit.sharding.parallel.activations.layouts import Cut, Peers, Terms
from parakit.tensors.compat.subclasses import example_of


class Share(NamedTuple):
    """A rule's view of a split activation. Only `local` differs between the ranks."""

    local: Tensor
    layout: Any  # A Cut or Terms, or None once every rank holds the whole.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    is_private: bool = False  # It must not be gathered.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def under(self, cut: Cut) -> Tensor:
        """The local tensor under a cut of the same dim."""
        return self.local if cut == self.layout else self.layout.recut(self.local, self.shape[cut.dim], cut)


class Piece(NamedTuple):
    """A rule's result in new memory: a local tensor, and a dim of `size` in all that is cut."""

    local: Any  # Or a Piece along the inner axis.
    cut: Cut
    size: int
    is_private: bool = False

    def as_share(self, order: Sequence[int] | None = None) -> Share:
        """Dense, with its dims in this order in memory, outermost first."""
        inner, dim = self.local, self.cut.dim
        local: Any = inner.as_share(order) if isinstance(inner, Piece) else in_order(inner, order)
        shape = (*local.shape[:dim], self.size, *local.shape[dim + 1 :])
        return Share(local, self.cut, shape, dense_strides(shape, order), 0, self.is_private)


def term_share(term: Tensor, peers: Peers) -> Share:
    """The sum of the ranks' terms, put off until something needs it."""
    order = order_of([example_of(stride) for stride in term.stride()])
    return Share(in_order(term, order), Terms(peers), tuple(term.shape), dense_strides(term.shape, order))


def whole_share(whole: Tensor) -> Share:
    return Share(whole, None, tuple(whole.shape), whole.stride(), whole.storage_offset())  # type: ignore[arg-type]


def order_of(strides: Sequence[int]) -> tuple[int, ...] | None:
    """The dims from outermost to innermost in memory. None stands for 0, 1, 2 and so on."""
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return None if order == sorted(order) else tuple(order)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def in_order(x: Tensor, order: Sequence[int] | None) -> Tensor:
    """Dense in that order, so that any view of the whole is a view of the share too."""
    if order is None:
        return x.contiguous()
    if (permuted := x.permute(*order)).is_contiguous():
        return x
    return permuted.contiguous().permute(*map(order.index, range(len(order))))


def map_leaves(fn: Callable[[Any], Any], kind: Any, value: Any) -> Any:
    """An operation's argument or result, with `fn` applied to what is of that kind. Lists do not nest."""
    if isinstance(value, kind):
        return fn(value)
    if type(value) is list or type(value) is tuple:
        return type(value)([fn(entry) if isinstance(entry, kind) else entry for entry in value])
    return value


def leaves(kind: Any, values: Any) -> list[Any]:
    """What is of that kind among an operation's arguments."""
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif type(value) is list or type(value) is tuple:
            found += [entry for entry in value if isinstance(entry, kind)]
    return found
