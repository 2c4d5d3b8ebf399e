"""Returns a rank's models to their state between two steps."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from parakit.cluster.protocol.collectives import Unrepaired
from parakit.tensors import recovery
from parakit.tensors.compat import resets


def reshard_models() -> None:
    """Between its forward and its backward, an FSDP2 root holds gathered copies in place of its parameters.

    An optimizer that was made from those would never train them.
    """
    resets.reshard_fsdp(_living(FSDPModule)[FSDPModule])


def reset_models(*, clear_gradients: bool) -> Unrepaired | None:
    """Resets every model of this process, whichever variable holds it. Nothing here communicates."""
    gc.collect()
    living = _living(FullyShardedDataParallel, FSDPModule, DistributedDataParallel, torch.Tensor)
    if living[FullyShardedDataParallel]:
        return Unrepaired("FullyShardedDataParallel (FSDP1) cannot be reset; fully_shard (FSDP2) can.", False)
    resets.reset_fsdp(living[FSDPModule], keep_gradients=not clear_gradients)
    if clear_gradients:
        # FSDP2 has two of each parameter, and a gradient left on either would be added to the next.
        for tensor in living[torch.Tensor]:
            if tensor.requires_grad and tensor.is_leaf:
                tensor.grad = None
    for ddp in filter(resets.can_reset_ddp, living[DistributedDataParallel]):
        resets.reset_ddp(ddp)
    recovery.reset_after_fault()
    if stuck := [ddp for ddp in living[DistributedDataParallel] if not resets.can_reset_ddp(ddp)]:
        return Unrepaired(
            "DDP with mixed_precision, delayed reductions, a built-in hook or an optimizer in backward "
            "keeps state that cannot be reset.",
            # Under mixed precision a broken step leaves the rounded copies in the parameters.
            is_sound=not any(ddp.mixed_precision for ddp in stuck),
        )
    return None


def _living(*kinds: type) -> dict[type, list[Any]]:
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    return {kind: [each for each in found if issubclass(type(each), kind)] for kind in kinds}
