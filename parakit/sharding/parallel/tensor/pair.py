"""The stretch from Colwise layers to a Rowwise one, in which each rank has part of the activations."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from parakit.errors import ShardingError
from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.collectives import Axis
from parakit.tensors.compat.autograd import in_backward, next_node_number, node_number


class Rows(NamedTuple):
    """How many rows each rank brought, and the shape in which this rank brought its own."""

    counts: list[int]
    shape: tuple[int, ...]


Spread = tuple[Tensor, Rows | None]


def count_rows(name: str, x: Tensor, width: int, axis: Axis, is_paired: bool) -> tuple[Tensor, Rows]:
    """This rank's input as a matrix, and the sizes of all. Collectives of unequal sizes would abort."""
    shape = tuple(x.shape[:-1])
    facts = [x.shape[:-1].numel(), x.shape[-1] if x.ndim else 0, x.itemsize, x.requires_grad, is_paired]
    counts, found, itemsizes, needs_grad, paired = axis.stacked(
        torch.tensor(facts, device=x.device)
    ).T.tolist()
    if set(found) != {width} or len(set(itemsizes)) > 1:
        raise ShardingError(
            f"{name!r} takes {width} features of one dtype, but the ranks bring {found} features of "
            f"{itemsizes} bytes each. Only the other dims may differ between ranks."
        )
    if len(set(paired)) > 1:
        raise ShardingError(
            f"Only some ranks have a hook, or have changed an attribute, between {name!r} and its Rowwise "
            "layer. Do the same on every rank."
        )
    if any(needs_grad) and not x.requires_grad:  # Every rank has to take part in sending gradients back.
        x = x.detach().requires_grad_()
    return x.reshape(counts[axis.index], width), Rows(counts, shape)


class Pair:
    """What the layers of one pair share during a call. `first` is the layer that opens it."""

    def __init__(self, axis: Axis, first: object, is_trained: Callable[[], bool]) -> None:
        self.axis, self.first, self._is_trained = axis, first, is_trained
        self.stream: int | None = None  # The side stream for dropout on the split activations, if any.
        self.is_open = False  # Whether the block's forward is running.
        self.is_binding = False  # Whether the block's attributes now suit split activations alone.
        self.is_suspended = False  # Whether something needs whole activations for now.
        self._rows: Rows | None = None
        self._oldest_node = 0
        self.forget()

    @property
    def applies(self) -> bool:
        """False for a layer called from outside its block, by code that no trial has seen."""
        # A backward pass may recompute a part.
        return not self.is_suspended and (self.is_open or self.is_binding or in_backward())

    @property
    def is_unfinished(self) -> bool:
        """Whether a Colwise layer has run, and the Rowwise layer has yet to."""
        return self._input is not None

    def forget(self) -> None:
        """Drops what an unfinished call has left."""
        self._input: tuple[Tensor, bool, Spread] | None = None
        self._sources: set[Node] | None = set()
        self._main_stream: list[Tensor] | None = None

    def abandon(self) -> None:
        """Ends a call, also one that never reached the Rowwise layer."""
        if self._main_stream is not None:
            randomness.rejoin(self._main_stream)
        self.forget()

    def spread(self, layer: object, x: Tensor, spread: Callable[[Tensor], Spread]) -> Spread:
        """`spread(x)`, once for all layers with the same input, so that they share one collective."""
        if layer is self.first:
            self.forget()
            self._oldest_node = next_node_number()
        if self._input is None or self._input[0] is not x or self._input[1] != torch.is_grad_enabled():
            self._input = (x, torch.is_grad_enabled(), spread(x))
        self._rows = self._input[2][1]
        return self._input[2]

    def enter(self, layer: object, y: Tensor, operands: Iterable[Tensor | None]) -> Tensor:
        """Notes a Colwise layer's result, and what it was computed from."""
        if not torch.is_grad_enabled():
            self._sources = None
        elif self._sources is not None and self._rows is None:
            if not y.requires_grad and self._is_trained():  # Split activations must show in the graph.
                y = y.requires_grad_().clone()
                operands = [y]
            self._sources.update(t.grad_fn for t in operands if t is not None and t.grad_fn is not None)
        if layer is self.first and self.stream is not None:
            self._main_stream = randomness.branch_off(self.stream)
        return y

    def leave(self, x: Tensor) -> Rows | None:
        """Ends the call at the Rowwise layer's input. Returns the rows that the ranks brought."""
        if self._sources and x.grad_fn is not None:
            self._sum_crossing_gradients(x.grad_fn, self._sources)
        self.abandon()
        return self._rows

    def _sum_crossing_gradients(self, last: Node, sources: set[Node]) -> None:
        """Finds the shared values that meet split activations, such as the weight of a norm on each head.

        Each rank computes only its part of their gradients, so those are summed as they leave.
        """
        is_split = dict.fromkeys(sources, True)
        pending = [last]
        while pending:
            node = pending[-1]
            if node in is_split:
                pending.pop()
                continue
            inputs = (
                [edge for edge, _ in node.next_functions] if node_number(node) >= self._oldest_node else []
            )
            if unknown := [edge for edge in inputs if edge is not None and edge not in is_split]:
                pending += unknown
                continue
            is_split[node] = any(is_split[edge] for edge in inputs if edge is not None)
            crossing = [edge is not None and not is_split[edge] for edge in inputs]
            if is_split[node] and any(crossing):
                node.register_hook(partial(_summed, self.axis, crossing))


def _summed(
    axis: Axis, crossing: list[bool], grads: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise ShardingError(
            "A backward pass with create_graph=True cannot go through split activations that meet a shared "
            "value, such as the weight of a PReLU or of a norm on each head. Use Colwise(axis, gather=True)."
        )
    pairs = zip(grads, crossing, strict=True)
    return tuple(axis.sum(grad) if crosses and grad is not None else grad for grad, crosses in pairs)
