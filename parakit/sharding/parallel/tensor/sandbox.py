"""Lets a module run on trial, and leaves it as it was."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from parakit.sharding.parallel import randomness
from parakit.tensors.compat.fsdp import unobserved
from parakit.tensors.compat.hooks import without_users_hooks
from parakit.tensors.nested import apply_to_tensors, tensors_in

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)


@contextmanager
def sandbox(block: nn.Module, training: bool) -> Iterator[None]:
    """Within it the module works on copies of its attributes and buffers, and the user's hooks rest."""
    saved = {m: (dict(vars(m)), dict(m.named_buffers(recurse=False))) for m in block.modules()}
    with torch.inference_mode(False), torch.no_grad(), unobserved(), without_users_hooks(saved):
        states = randomness.get_states()
        try:
            for module, (attributes, buffers) in saved.items():
                module.training = training
                vars(module).update(apply_to_tensors(_copied, _stores(module)))
                for name, buffer in buffers.items():
                    setattr(module, name, buffer.clone())
                for name, param in module.named_parameters(recurse=False):
                    if name not in attributes and _is_constant(param):
                        vars(module)[name] = _moved_a_little(param)  # This hides the parameter.
            yield
        finally:
            for module, (attributes, buffers) in saved.items():
                for name in vars(module).keys() - attributes.keys():
                    del vars(module)[name]
                vars(module).update(attributes)
                for name, buffer in buffers.items():
                    setattr(module, name, buffer)
            randomness.set_states(states)


def kept_tensors(block: nn.Module) -> list[Tensor]:
    """The tensors in the attributes and buffers of a module and of those within it."""
    held = [*tensors_in([_stores(module) for module in block.modules()]), *block.buffers()]
    return [tensor for tensor in held if _has_values(tensor)]


def copy_inputs(inputs: Any) -> Any:
    """A deep copy, also of tensors from the middle of a graph, such as those in a key-value cache."""
    with _CloningTensors():
        return copy.deepcopy(inputs)


@contextmanager
def as_in_training() -> Iterator[None]:
    """With a graph that keeps no tensors, and without dropout.

    A mask on a share is no part of the mask on the whole, so the two could not be compared.
    """
    with torch.enable_grad(), saved_tensors_hooks(lambda _: None, lambda kept: kept), _WithoutDropout():
        yield


class _CloningTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        with torch.enable_grad():
            return args[0].detach().requires_grad_(args[0].requires_grad).clone()


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func is F.scaled_dot_product_attention and len(args) < 5:
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


def _stores(module: nn.Module) -> dict[str, Any]:
    """The attributes in which a module's own code may keep tensors."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, Tensor | list | tuple | dict | deque) and name not in _MODULE_ATTRIBUTES
    }


def _has_values(tensor: Tensor) -> bool:
    """False also for a view of a parameter whose memory FSDP has freed."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not tensor.is_meta and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())


def _copied(tensor: Tensor) -> Tensor:
    return tensor.clone() if _has_values(tensor) and not isinstance(tensor, nn.Parameter) else tensor


def _is_constant(param: Tensor) -> bool:
    is_float = _has_values(param) and param.is_floating_point() and param.itemsize > 1
    return is_float and param.numel() > 0 and bool(param.min() == param.max())


def _moved_a_little(param: Tensor) -> Tensor:
    """A gate that starts at zero hides its branch, but only until training has moved it."""
    steps = torch.linspace(0.2, 0.4, param.numel(), device=param.device)
    return param + steps.view(param.shape).to(param.dtype)
