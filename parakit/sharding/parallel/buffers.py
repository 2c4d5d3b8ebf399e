"""Takes back what a pass has written to a model's buffers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from parakit.tensors.compat.dtensor import local_tensor


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    kept = {name: local_tensor(buffer).detach().clone() for name, buffer in model.named_buffers()}
    yield
    for name, buffer in model.named_buffers():
        if name in kept and (local := local_tensor(buffer)).shape == kept[name].shape:
            local.data.copy_(kept[name])
