"""One call of an operation as a rule sees it, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parakit.sharding.parallel.activations.layouts import Cut
from parakit.sharding.parallel.activations.share import Piece, Share, leaves, map_leaves, term_share
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.compat.subclasses import Operation, by_name


class Declined(Exception):
    """The rule cannot work on these shares. It must say so on every rank, before it changes anything."""


class Call:
    """Arguments are Shares where they are split. `lead` is the Share whose cut the others follow.

    A rule decides by whole shapes and cuts alone, never by a local tensor: that keeps the ranks in step.
    A local tensor may itself be split along the tensor axis, and acts as a plain one.
    It returns a Piece for each result that stays split, and a plain tensor for each that is whole.
    """

    def __init__(self, operation: Operation, args: list[Any], kwargs: dict[str, Any], lead: Share) -> None:
        self.operation, self.args, self.kwargs = operation, args, kwargs
        self.follow(lead)

    def follow(self, lead: Share) -> None:
        self.lead = lead
        self.cut: Cut = lead.layout
        self.size = lead.shape[self.cut.dim]

    def named(self) -> dict[str, Any]:
        return by_name(self.operation, self.args, self.kwargs)

    def operands(self) -> list[Any]:
        return leaves((Share, Tensor), (*self.args, *self.kwargs.values()))

    def run(self, localise: Callable[[Any], Any]) -> Any:
        """The operation, on what `localise` makes of each tensor."""
        args = [map_leaves(localise, (Share, Tensor), arg) for arg in self.args]
        kwargs = {name: map_leaves(localise, (Share, Tensor), arg) for name, arg in self.kwargs.items()}
        return self.operation(*args, **kwargs)

    def local(self, x: Any, dim: int | None, *, broadcasts: bool = False) -> Tensor:
        """An operand's share, if `dim` is the one that matches the cut dim. With None it must be whole."""
        if dim is None or dim < 0 or (broadcasts and x.shape[dim] == 1 and self.size != 1):
            require(not isinstance(x, Share))
            return x
        require(x.shape[dim] == self.size)
        return cut_along(x, self.cut.at(dim))

    def pieces(self, results: Any, dim: int) -> Any:
        """The results, each cut along this dim."""
        cut = self.cut.at(dim)
        return map_leaves(lambda local: Piece(local, cut, self.size), Tensor, results)

    def summed(self, term: Tensor) -> Any:
        """The sum of the ranks' terms. That of a gradient along a context axis is put off: most belong to
        a parameter, which needs no collective here.
        """
        return term_share(term, self.cut.peers) if self.puts_sums_off() else self.cut.peers.reduced(term)

    def puts_sums_off(self) -> bool:
        return self.cut.peers.is_outer and in_backward() and not torch.is_grad_enabled()

    def require_all_ranks(self) -> None:
        """Many kernels refuse an empty tensor, and would do so on one rank alone."""
        require(min(self.cut.held) > 0)


def cut_along(x: Any, cut: Cut) -> Tensor:
    """The local tensor of a Share or of a plain tensor."""
    if not isinstance(x, Share):
        return cut.take(x)
    require(x.layout.dim == cut.dim)
    return x.under(cut)


def require(condition: object) -> None:
    if not condition:
        raise Declined


Rule = Callable[[Call], Any]
Rules = dict[str, Rule]  # By an operation's name, or by that and its overload, as in "max.dim".


def named(names: str, rule: Rule) -> Rules:
    return dict.fromkeys(names.split(), rule)
