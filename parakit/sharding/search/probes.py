"""Probes are simple plans without a pipeline. Their traces bound those of many others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from parakit.sharding.search.choices import Choice
from parakit.sharding.search.study import Study
from parakit.sharding.simulate.tracing.ranks import ragged_rows

# With so many tokens on a rank, what does not grow with the rows is below a hundredth of the work.
_ENOUGH_TOKENS = 2**18


def probes_of(choice: Choice, study: Study) -> list[Choice]:
    """Those that tell about a plan. All plans share the first, and the last has the plan's own microbatch.

    Each of the others has a large batch, and one way of splitting its work.
    """

    def large(ep: int) -> Choice:
        return Choice(rep=max(1, study.rows // (ep * enough)), ep=ep)

    enough = -(-_ENOUGH_TOKENS // study.length)
    base = large(choice.ep)
    tensor = base._replace(tp=choice.tp, sequence=choice.sequence)
    count = min(choice.microbatches, choice.rows_of(study.rows), 2)
    closest = tensor._replace(
        rep=max(1, study.rows // (count * choice.microbatch_rows(study.rows) * choice.ep)),
        cp=choice.cp,
        recompute=choice.recompute,
        microbatches=count,
    )
    chain = large(1), base, base._replace(recompute=choice.recompute), tensor, base._replace(cp=choice.cp)
    return list(dict.fromkeys((*chain, closest)))


def is_large(rows: int, study: Study) -> bool:
    return rows * study.length >= _ENOUGH_TOKENS


def batch_for_probes(batch: Any) -> Any:
    """A padded or packed row costs all beside it a mask, which a plan with smaller parts may spare them."""
    ragged = ragged_rows(batch)
    if ragged.all() or not ragged.any() or not isinstance(batch, Mapping):
        return batch
    plain = dict(batch)
    for name, value in batch.items():
        if isinstance(value, torch.Tensor) and value.ndim == 2 and "mask" in str(name):
            plain[name] = torch.ones_like(value)
        elif isinstance(value, torch.Tensor) and value.ndim == 2 and "position" in str(name):
            plain[name] = torch.arange(value.shape[1], dtype=value.dtype).expand_as(value)
    return plain
