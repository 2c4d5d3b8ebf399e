"""What a dry run sends to its process: a model without its weights, and the rest of a step."""

from __future__ import annotations

import io
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.sharding.training.losses import LossFn

MakeOptimizer = Callable[..., torch.optim.Optimizer]
_MOST_ELEMENTS = 2**16  # Of a buffer or a constant that keeps its values.


class Step(NamedTuple):
    """What the model is trained with. `autocast` is the dtype of the caller's torch.autocast, if any."""

    model: nn.Module
    loss_fn: LossFn | None
    optimizer: MakeOptimizer | None
    autocast: torch.dtype | None


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, keeps_values: Callable[[Tensor], bool]) -> None:
        super().__init__(file)
        self._keeps_values = keeps_values

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # Errors name the file, which cloudpickle would drop.
            return marshal.loads, (marshal.dumps(value),)
        if nn.parameter.is_lazy(value):
            raise TypeError("a lazy module has no shapes until its first call")
        if not isinstance(value, Tensor):
            return super().reducer_override(value)
        is_parameter = isinstance(value, nn.Parameter)
        if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
            raise TypeError(
                f"it holds a {type(value).__name__} with layout {value.layout}, not a plain tensor"
            )
        data = None
        if not is_parameter and not value.is_meta and self._keeps_values(value):
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        fields = tuple(value.shape), value.dtype, data, is_parameter, value.requires_grad
        return _tensor, fields, vars(value) or None, None, None, _set_attributes


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _tensor(
    shape: tuple[int, ...], dtype: torch.dtype, data: Any, is_parameter: bool, trains: bool
) -> Tensor:
    if data is None or not data.size:
        tensor = torch.empty(shape, dtype=dtype, device="meta" if data is None else "cpu")
    else:
        tensor = torch.from_numpy(data).view(dtype).view(shape)
    return nn.Parameter(tensor, trains) if is_parameter else tensor.requires_grad_(trains)


def pack(value: Any, what: str, keeps_values: Callable[[Tensor], bool] | None = None) -> bytes:
    """Pickles a value. Parameters and large tensors arrive on the meta device."""
    file = io.BytesIO()
    try:
        _Packer(file, keeps_values or (lambda tensor: tensor.numel() <= _MOST_ELEMENTS)).dump(value)
    except Exception as error:
        raise ShardingError(
            f"A dry run has a process of its own, and cannot send it {what}: {error}. Pass a plain model "
            "that is not sharded yet, and keep open files, locks and process groups out of its "
            "attributes, its hooks and loss_fn."
        ) from None
    return file.getvalue()


def unpack(data: bytes, with_shape_of: Callable[[Tensor], Tensor] | None = None) -> Any:
    """`with_shape_of` replaces each tensor that arrives without values, unless it is a parameter."""

    def restored(*fields: Any) -> Tensor:
        tensor = _tensor(*fields)
        is_replaced = with_shape_of and tensor.is_meta and not isinstance(tensor, nn.Parameter)
        return with_shape_of(tensor) if with_shape_of and is_replaced else tensor

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return restored if found is _tensor else found

    return Unpacker(io.BytesIO(data)).load()
