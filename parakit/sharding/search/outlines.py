"""Which blocks and parameters each position along a pipeline holds. Without a pipeline there is one."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.pipeline import Stage
from parakit.sharding.plan.resolved import Resolved


class Size(NamedTuple):
    """Whole parameters, as they are gathered, and their gradients, as they are reduced. In bytes."""

    parameters: int
    gradients: int


@dataclass(frozen=True, eq=False)
class Holder:
    """The FSDP units of one position, and its shares of all parameters and of those that train."""

    root: Size
    units: Counter[Size]
    stored: float
    trained: float
    total: Size


@dataclass(frozen=True, eq=False)
class Outline:
    plan: PlanOptions
    stages: tuple[Stage, ...]
    holders: tuple[Holder, ...]
    gradient_bytes: int  # As they are stored.


def outline_of(resolved: Resolved) -> Outline:
    """For a plan whose only axis of more than one rank is the pipeline's."""
    plan = resolved.plan
    units: list[dict[object, list[int]]] = [{} for _ in plan.mesh.ranks]
    stored, trained = Counter[int | None](), Counter[int | None]()
    for placed in resolved.placed:
        if not placed.is_parameter:
            continue
        tensor, trains = placed.tensor, placed.tensor.requires_grad
        gathered = plan.param_dtype or tensor.dtype
        for position in (None, *placed.layout.mesh.ranks):
            stored[position] += tensor.nbytes
            trained[position] += tensor.nbytes * trains
            if position is not None and placed.unit is not None:
                size = units[position].setdefault(placed.unit, [0, 0])
                size[0] += tensor.numel() * gathered.itemsize
                size[1] += tensor.numel() * (plan.reduce_dtype or gathered).itemsize * trains
    holders = []
    for position, sizes in enumerate(units):
        total = Size(*(sum(size[part] for size in sizes.values()) for part in range(2)))
        root = Size(*sizes.pop(resolved.model, (0, 0)))
        held, training = (counts[position] / (counts[None] or 1) for counts in (stored, trained))
        holders.append(Holder(root, Counter(Size(*size) for size in sizes.values()), held, training, total))
    return Outline(plan, resolved.rules.stages, tuple(holders), trained[None])
