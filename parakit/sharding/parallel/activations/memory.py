"""The memory behind a split activation and all its views.

A view never holds a copy. When one needs another layout, the memory itself takes that layout, and every
view is worked out again. So a write through any of them shows in all, as it does on a plain tensor.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from parakit.sharding.parallel.activations.layouts import Cut, Terms
from parakit.sharding.parallel.activations.rules.views import VIEW_RULES, rearranged_term
from parakit.sharding.parallel.activations.share import Share, in_order, order_of, whole_share
from parakit.tensors.compat.subclasses import Operation, example_of


class Step(NamedTuple):
    """One view operation, and which of its results is meant if it has several."""

    operation: Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    choice: int | None = None

    def results(self, share: Share) -> Any:
        """A Share or a list of them; a Cut under which there would be; or None."""
        if share.layout is None:
            found = self.operation(share.local, *self.args, **self.kwargs)
            return list(map(whole_share, found)) if isinstance(found, list | tuple) else whole_share(found)
        if isinstance(share.layout, Terms):
            return rearranged_term(self.operation, share, self.args)
        rule = VIEW_RULES.get(self.operation)
        return None if rule is None else rule(share, *self.args, **self.kwargs)


class Memory:
    """`is_fixed` marks memory that compiled code has handed over, and whose views are not all known."""

    __slots__ = ("base", "is_copied", "is_fixed", "writes")

    def __init__(self, base: Share, *, is_fixed: bool = False, is_copied: bool = False) -> None:
        self.base, self.is_fixed = base, is_fixed
        self.is_copied = is_copied  # A copy stands in for a view, so a write would not reach all.
        self.writes = 0  # Torch counts none under inference mode.

    def view(self, steps: tuple[Step, ...]) -> Share | None:
        """The share that these steps lead to, or None if the present layout does not allow them."""
        share = self.base
        for step in steps:
            found = step.results(share)
            if found is None or isinstance(found, Cut):
                return None
            share = found if step.choice is None else found[step.choice]
        return share

    def make_whole(self) -> None:
        base = self.base
        whole = base.layout.join(base.local, base.shape)
        self.base = base._replace(local=in_order(whole, self._order()), layout=None)

    def recut(self, cut: Cut) -> None:
        self.base = self.base._replace(local=in_order(self.base.under(cut), self._order()), layout=cut)

    def _order(self) -> tuple[int, ...] | None:
        return order_of([example_of(stride) for stride in self.base.strides])
