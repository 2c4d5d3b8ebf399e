"""Small values that come back from a device without making the host wait."""

from __future__ import annotations

import torch
from torch import Tensor


class HostCopy:
    """A tensor on its way to the CPU. One that is there already has arrived at once."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.to("cpu", non_blocking=True, copy=True)
        self._event = (
            None if tensor.is_cpu else torch.accelerator.current_stream(tensor.device).record_event()
        )

    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def values(self) -> Tensor:
        """The copy. Unless it has arrived, this waits for the device."""
        if self._event is not None:
            self._event.synchronize()
        return self._values
