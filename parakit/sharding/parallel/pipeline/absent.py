"""What a stage has in the place of a value that an earlier stage has not sent."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from parakit.errors import ShardingError
from parakit.sharding.parallel.activations.share import map_leaves
from parakit.tensors.compat import subclasses
from parakit.tensors.compat.pipelines import without_memory

Slot = Hashable  # Names a tensor of a forward pass alike on all stages, and in all steps.


class Absent(Tensor):
    """Has a tensor's shape and no values. Computing with it gives zeros, and calls `on_use(slot)`.

    That spoils the step, which is then run again with the tensor sent.
    """

    __torch_function__ = subclasses.NO_TORCH_FUNCTION
    slot: Slot
    on_use: Callable[[Slot], None]

    @staticmethod
    def __new__(  # type: ignore[misc]
        cls: type,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        slot: Slot,
        on_use: Callable[[Slot], None],
    ) -> Absent:
        tensor = without_memory(cls, shape, dtype, device)
        tensor.slot, tensor.on_use = slot, on_use
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def as_zeros(self) -> Tensor:
        self.on_use(self.slot)
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x = args[0]
        if operation is torch.ops.aten.view.default and tuple(args[1]) == x.shape:
            # Autograd does this to an input that a custom function returns.
            return Absent(x.shape, x.dtype, x.device, x.slot, x.on_use)
        named = {name: map_leaves(cls.as_zeros, cls, value) for name, value in (kwargs or {}).items()}
        return operation(*(map_leaves(cls.as_zeros, cls, arg) for arg in args), **named)

    def tolist(self) -> Any:
        return self.as_zeros().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.as_zeros().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_zeros()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Absent(shape={tuple(self.shape)}, dtype={self.dtype}, on an earlier stage)"


class Unsent:
    """Stands for a value that cannot be pickled. Any use of it is an error."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return Unsent, (self._kind,)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ShardingError(
            f"This stage uses a {self._kind} that an earlier stage has made, and that cannot be pickled to "
            "be sent. Hand on tensors, numbers, and containers or plain objects of those."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __getitem__ = __iter__ = __len__ = _refuse
