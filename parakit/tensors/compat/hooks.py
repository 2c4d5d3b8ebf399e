"""The private stores in which torch keeps the hooks of modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Their hooks move parameters, reduce gradients or count calls, and never read an activation's values.
_MACHINERY = ("parakit.", "torch.distributed.", "torch.utils.module_tracker", "torch._dynamo.")


def has_users_hooks(module: nn.Module | None) -> bool:
    """Whether a call of this module runs a hook of the user's. None asks for the hooks on all modules."""
    return any(_is_users(hook) for store in _stores(module) for hook in store.values())


@contextmanager
def without_users_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Holds back the user's hooks on these modules, and those on all modules."""
    held = [(s, dict(s)) for m in (None, *modules) for s in _stores(m) if any(map(_is_users, s.values()))]
    try:
        for store, hooks in held:
            store.update({key: _do_nothing for key, hook in hooks.items() if _is_users(hook)})
        yield
    finally:
        for store, hooks in held:
            store.update({key: hook for key, hook in hooks.items() if key in store})


def _stores(module: nn.Module | None) -> list[dict[int, Any]]:
    if module is None:
        return [getattr(torch_module, f"_global{kind}") for kind in _KINDS]
    return [getattr(module, kind) for kind in _KINDS]


def _is_users(hook: Any) -> bool:
    while (inner := getattr(hook, "__wrapped__", None) or getattr(hook, "func", None)) is not None:
        hook = inner
    return not (getattr(hook, "__module__", None) or "").startswith(_MACHINERY)


def _do_nothing(*_: Any) -> None:
    return None
