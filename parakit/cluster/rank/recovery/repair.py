"""Returns a rank's models to their state between two steps."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from parakit.errors import ParakitError
from parakit.tensors import recovery
from parakit.tensors.compat import steps


def reshard_models() -> None:
    """Between its forward and its backward, an FSDP2 root holds gathered copies in place of its parameters.

    An optimizer that was made from those would never train them.
    """
    steps.reshard_fsdp(_living(FSDPModule)[FSDPModule])


def reset_models(*, clear_gradients: bool) -> None:
    """Resets every model of this process, whichever variable holds it. Nothing here communicates."""
    gc.collect()
    living = _living(FullyShardedDataParallel, FSDPModule, DistributedDataParallel, torch.Tensor)
    if living[FullyShardedDataParallel]:
        raise ParakitError("FullyShardedDataParallel (FSDP1) cannot be reset; fully_shard (FSDP2) can.")
    steps.reset_fsdp(living[FSDPModule], keep_gradients=not clear_gradients)
    if clear_gradients:
        # FSDP2 has two of each parameter, and a gradient left on either would be added to the next.
        for tensor in living[torch.Tensor]:
            if tensor.requires_grad and tensor.is_leaf:
                tensor.grad = None
    for ddp in living[DistributedDataParallel]:
        steps.reset_ddp(ddp)
    recovery.reset_after_fault()


def _living(*kinds: type) -> dict[type, list[Any]]:
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    return {kind: [each for each in found if issubclass(type(each), kind)] for kind in kinds}
