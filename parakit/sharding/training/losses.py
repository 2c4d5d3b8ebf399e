"""Calls a model on a batch, and gives its loss as a sum and a count, which add up over ranks and parts."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.sharding.plan.batches import count_rows
from parakit.tensors.compat.fsdp import WRAPPER_NAMES
from parakit.tensors.nested import apply_to_tensors

LossFn = Callable[[Any, Any], Any]

_IGNORED = -100


def sum_and_count(
    model: nn.Module, batch: Any, loss_fn: LossFn | None, batch_axes: tuple[str, ...] = ()
) -> tuple[Tensor, Tensor]:
    """Two 0-d tensors on the loss's device. The count is a float64."""
    is_mean = True
    if loss_fn is None:
        loss, count = _own_loss(model, batch)
    else:
        result = loss_fn(call_model(model, batch, drop_extras=True), batch)
        is_mean = not (isinstance(result, tuple | list) and len(result) == 2)
        loss, count = (result, count_rows(batch)) if is_mean else result
    loss = _scalar(loss, "loss", batch_axes)
    loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
    if isinstance(count, int | float):
        count = torch.full((), count, dtype=torch.float64, device=loss.device)
    count = _scalar(count, "count", batch_axes).detach().to(loss.device, torch.float64)
    # A mean over nothing is NaN.
    return torch.where(count > 0, loss * count.to(loss.dtype), 0) if is_mean else loss, count


def call_model(model: nn.Module, batch: Any, *, drop_extras: bool = False) -> Any:
    """With `drop_extras`, entries for which `forward` has no argument are left for the loss."""
    kinds = inspect.Parameter
    declared = inspect.signature(_unwrapped(model).forward).parameters if drop_extras else None
    if isinstance(batch, Mapping):
        if declared is not None and all(each.kind != kinds.VAR_KEYWORD for each in declared.values()):
            return model(**{name: value for name, value in batch.items() if name in declared})
        return model(**batch)
    if not isinstance(batch, tuple | list):
        return model(batch)
    if declared is not None and all(each.kind != kinds.VAR_POSITIONAL for each in declared.values()):
        return model(*batch[: sum(each.kind < kinds.VAR_POSITIONAL for each in declared.values())])
    return model(*batch)


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return next((_unwrapped(child) for name, child in model.named_children() if name in WRAPPER_NAMES), model)


def _own_loss(model: nn.Module, batch: Any) -> tuple[Any, Tensor | int]:
    keys = [key for key in ("shift_labels", "labels") if isinstance(batch, Mapping) and key in batch]
    labels = next((batch[key] for key in keys if isinstance(batch[key], Tensor)), None)
    counts: dict[str, Tensor] = {}
    if labels is not None and labels.dtype == torch.int64:
        output = call_model(
            model, {**batch, **{k: _Labels.of(labels, counts) for k in keys if batch[k] is labels}}
        )
    else:
        output = call_model(model, batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise ShardingError(
            f"The model returned a {type(output).__name__} without a loss. Put `labels` in the batch if the "
            "model computes its own loss, or pass loss_fn, a function of the output and the batch."
        )
    if labels is None:
        return loss, count_rows(batch)
    return loss, counts.get("scored", counts.get("shifted", (labels != _IGNORED).sum()))


class _Labels(Tensor):
    """Labels that count how many of them the loss is a mean over. A causal model never scores the first."""

    counts: dict[str, Tensor]

    @staticmethod
    def of(labels: Tensor, counts: dict[str, Tensor]) -> _Labels:
        watched = labels.as_subclass(_Labels)
        watched.counts = counts
        return watched

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        counts: dict[str, Tensor] = {}

        def plain(tensor: Tensor) -> Tensor:
            nonlocal counts
            if not isinstance(tensor, _Labels):
                return tensor
            counts = getattr(tensor, "counts", counts)
            return tensor.as_subclass(Tensor)

        args, kwargs = apply_to_tensors(plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if func in (F.cross_entropy, F.nll_loss) and kwargs.get("reduction") != "none":
            scored = args[1] != kwargs.get("ignore_index", _IGNORED)
            weight = kwargs.get("weight")
            counts.setdefault(
                "scored", (scored if weight is None else weight[args[1] * scored] * scored).sum()
            )
        elif func is Tensor.__getitem__ and isinstance(args[1], tuple) and _drops_first(args[1][-1]):
            counts.setdefault("shifted", (result != _IGNORED).sum())  # For a loss with a kernel of its own.
        is_derived = type(result) is Tensor and result.dtype == torch.int64 and func.__name__ != "__get__"
        return _Labels.of(result, counts) if is_derived else result


def _drops_first(index: Any) -> bool:
    return isinstance(index, slice) and index == slice(1, None)


def _scalar(value: Any, what: str, batch_axes: tuple[str, ...]) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ShardingError(
            f"The {what} must be one number in a tensor, but is {found}. loss_fn returns the mean over its "
            "rows, or a pair of a sum and a count."
        )
    if isinstance(value, DTensor):
        if set(value.device_mesh.mesh_dim_names or ()) & set(batch_axes):
            raise ShardingError(
                f"The {what} is a DTensor over the rows of all ranks, but forward_backward needs that of "
                "this rank's rows. List the module in the plan's local_outputs, or call backward yourself."
            )
        value = value.full_tensor()
    return value.reshape(())
