"""Notices changes of which no optimizer tells: updates by hand, moving averages, and clipped gradients."""

from __future__ import annotations

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.cluster.protocol.messages import Changes
from parakit.cluster.rank.recovery.samples import Mark, digest, gradient_of, sample
from parakit.tensors.compat import steps

_SOUGHT = (Tensor, torch.optim.Optimizer)
_PLAIN = (Tensor, nn.Parameter, DTensor)


class HandUpdates:
    """Follows the tensors that are trained without an optimizer, from one backward pass to the next.

    Since the last optimizer step, `update` counts the stretches in which any of them changed; `updated` and
    `left_out` count, in those, the tensors that did and the ones that had a gradient but did not.
    """

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._marks: list[tuple[Mark, bool]] = []  # with whether the tensor had a gradient

    def mark(self, tensors: list[Tensor] | None = None) -> None:
        """Starts a stretch, with these tensors or else the same ones."""
        if tensors is None:
            tensors = _living(mark for mark, _ in self._marks)
        self._marks = [(Mark.of(each), _is_nonzero(gradient_of(each))) for each in tensors]

    def after_step(self) -> None:
        """Ranks that have stepped equally often are all past the updates before that."""
        for name in ("update", "updated", "left_out"):
            self._counts.pop(name, None)
        self.mark()

    def count(self) -> None:
        updated = left_out = 0
        for mark, had_gradient in self._marks:
            if (tensor := mark.tensor()) is None:
                continue
            if steps.version_of(tensor) != mark.version or _was_written(mark, tensor):
                updated += 1
            elif had_gradient:
                left_out += 1
        if updated:
            self._counts.update(update=1, updated=updated, left_out=left_out)


class ParameterEdits:
    """Follows all other parameters, since the last optimizer step: those that it trains, and frozen ones."""

    def __init__(self) -> None:
        self._marks: list[Mark] = []

    def watch(self, tensors: Iterable[Tensor], *, without: Iterable[Tensor] = ()) -> None:
        unwanted = set(map(id, without))
        self._marks = [mark for mark in self._marks if id(mark.tensor()) not in unwanted]
        known = set(map(id, _living(self._marks)))
        self._marks += [Mark.of(each) for each in tensors if id(each) not in known]

    def mark(self, tensors: list[Tensor] | None = None) -> None:
        self._marks = list(map(Mark.of, _living(self._marks) if tensors is None else tensors))

    def changes(self, optimized: Iterable[Tensor]) -> Changes:
        gc.collect()  # A dead model that only this rank still holds would make it look unlike the others.
        found, owned = Changes(defaultdict(Counter), defaultdict(Counter)), set(map(id, optimized))
        for mark in self._marks:
            if (tensor := mark.tensor()) is None:
                continue
            kind = (id(tensor) in owned, tuple(tensor.shape), str(tensor.dtype))
            if isinstance(tensor, DTensor) and not all(each.is_replicate() for each in tensor.placements):
                found.shards[kind].update(
                    held=1,
                    edits=steps.version_of(tensor) - mark.version,
                    readable=mark.values is not None,
                    written=_was_written(mark, tensor),
                )
            elif None not in (before := digest(mark.values), now := digest(sample(tensor))):
                found.copies[kind, before][now] += 1
        return found


class GradientEdits:
    """Counts how often the optimizers' gradients were changed since the last backward pass."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._marks: dict[int, tuple[int, int] | None] = {}

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers.add(optimizer)

    def parameters(self) -> list[Tensor]:
        return parameters_of(list(self._optimizers))

    def mark(self) -> None:
        self._marks = self._gradients()

    def counts(self) -> dict[str, int]:
        """The fewest and the most edits of one gradient, which do not depend on how many a rank holds."""
        edits, gradients = [], self._gradients()
        for key, before in self._marks.items():
            if now := gradients.get(key):
                edits.append(now[1] - before[1] if before and before[0] == now[0] else 1)
        return {"fewest_edits": min(edits, default=0), "most_edits": max(edits, default=0)}

    def _gradients(self) -> dict[int, tuple[int, int] | None]:
        """The identity and version of each parameter's gradient."""
        return {
            id(param): None if (grad := gradient_of(param)) is None else (id(grad), steps.version_of(grad))
            for param in self.parameters()
        }


def search() -> tuple[list[Tensor], list[Tensor]]:
    """The tensors of this process that have a gradient and no optimizer, and all other parameters."""
    everything = [each for each in gc.get_objects() if issubclass(type(each), _SOUGHT)]
    owned = set(map(id, parameters_of(each for each in everything if not issubclass(type(each), Tensor))))
    by_hand, others = [], []
    for each in everything:
        if type(each) not in _PLAIN:
            continue
        if id(each) not in owned and gradient_of(each) is not None:
            by_hand.append(each)
        elif id(each) in owned or isinstance(each, nn.Parameter):
            others.append(each)
    return by_hand, others


def parameters_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[Tensor]:
    groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
    return list({id(param): param for group in groups for param in group["params"]}.values())


def _living(marks: Iterable[Mark]) -> list[Tensor]:
    return [tensor for mark in marks if (tensor := mark.tensor()) is not None]


def _is_nonzero(tensor: Tensor | None) -> bool:
    values = sample(tensor)
    return values is not None and digest(values) is not None and any(values.tolist())


def _was_written(mark: Mark, tensor: Tensor) -> bool:
    before, now = digest(mark.values), digest(sample(tensor))
    return None not in (before, now) and before != now


def any_changed(marks: Iterable[Mark]) -> bool:
    return any(
        steps.version_of(tensor) != mark.version or _was_written(mark, tensor)
        for mark in marks
        if (tensor := mark.tensor()) is not None
    )
