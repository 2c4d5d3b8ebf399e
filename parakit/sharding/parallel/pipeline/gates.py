"""Lets a pipeline decide what a call of a module does, before any of the module's hooks runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

Gate = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_ATTRIBUTE = "_parakit_gate"


def set_gate(module: nn.Module, gate: Gate) -> None:
    """From now on a call of the module is `gate(its call until now, args, kwargs)`."""
    kind: type = type(module)
    module.__class__ = _gated(kind)
    vars(module)[_ATTRIBUTE] = gate


@cache
def _gated(kind: Any) -> type:
    # Not a hook: a subclass's own __call__ may start a checkpoint, and FSDP's hook would gather.
    @torch.compiler.disable
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        gate, inner = vars(self).get(_ATTRIBUTE), partial(kind.__call__, self)
        return inner(*args, **kwargs) if gate is None else gate(inner, args, kwargs)

    namespace = {"__call__": call, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), namespace)
