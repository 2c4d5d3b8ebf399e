"""How ranks tell each other which call of an expert, or which result, is on its way."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.expert.exchange import Form
from parakit.tensors.groups import gather_values, host_group

Value = TypeVar("Value")
_SLOT = 1024  # Bytes. The usual message fits, and so takes one collective.


class Outline(NamedTuple):
    """Any value without its tensors, which travel apart."""

    pickled: bytes
    forms: tuple[Form, ...]

    @staticmethod
    def of(value: Any) -> tuple[Outline, list[Tensor]]:
        tensors: list[Tensor] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, entry: Any) -> int | None:
                if not isinstance(entry, Tensor):
                    return None
                tensors.append(edges.whole(entry) if torch.is_grad_enabled() else edges.whole(entry).detach())
                return len(tensors) - 1

        Pickler(stream := io.BytesIO()).dump(value)
        return Outline(stream.getvalue(), tuple(map(Form.of, tensors))), tensors

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Tensor:
                return tensors[index]

        return Unpickler(io.BytesIO(self.pickled)).load()


def tell(value: Value, group: dist.ProcessGroup) -> list[Value]:
    """Each rank's value. It involves only the hosts."""
    if group.size() == 1:
        return [value]
    data = pickle.dumps(value)
    slot = np.zeros(_SLOT, dtype=np.uint8)
    if len(data) <= _SLOT:
        slot[: len(data)] = np.frombuffer(data, dtype=np.uint8)
    slots = torch.empty(group.size(), _SLOT, dtype=torch.uint8, device="cpu")
    dist.all_gather(list(slots), torch.from_numpy(slot), group=host_group(group))
    if not (everyone := slots.numpy())[:, 0].all():  # No pickle starts with a zero.
        return gather_values(value, group)
    return [pickle.loads(theirs.tobytes()) for theirs in everyone]
