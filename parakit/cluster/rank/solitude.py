"""Looking at one rank's values while the other ranks take no part: in the debugger, or for help."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parakit.errors import ParakitError
from parakit.tensors.compat.steps import is_freed

_ALONE = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """In here this thread starts no collective, and reads no tensor whose memory is gone."""
    token = _ALONE.set(True)
    try:
        with _NoFreedMemory():
            yield
    finally:
        _ALONE.reset(token)


def is_alone() -> bool:
    return _ALONE.get()


def refuse_if_alone() -> None:
    if _ALONE.get():
        raise ParakitError(
            "This needs a collective, and the other ranks take no part in looking at one rank. Use "
            "x.to_local() for this rank's share of a DTensor, or x.local for that of a split activation."
        )


class _NoFreedMemory(TorchFunctionMode):
    """A frame can still hold a parameter that FSDP gathered and has freed. Reading that ends the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [each for listed in given if isinstance(listed, list | tuple) for each in listed]
        freed = [each for each in given if isinstance(each, torch.Tensor) and is_freed(each)]
        if freed and getattr(func, "__name__", "") not in ("__get__", "size", "dim", "numel"):
            text = f"<a {tuple(freed[0].shape)} tensor whose memory has been freed, as FSDP does after use>"
            if func is torch.Tensor.__repr__:
                return text
            raise ParakitError(f"Cannot read {text}. The module's own parameter holds this rank's share.")
        return func(*args, **(kwargs or {}))
