"""Notices, at each call of a block, what its trial has not covered."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import Any

from torch import nn

from parakit.tensors.compat.hooks import has_users_hooks

Flags = frozenset[tuple[int | str, object]]


def flags_of(inputs: tuple[tuple[Any, ...], dict[str, Any]], only_bools: bool) -> Flags:
    """The arguments of a call that may choose a branch. Of a number, only whether it is zero."""
    args, kwargs = inputs
    kinds = bool if only_bools else bool | str | Enum | int | float | None
    named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return frozenset(
        (name, value == 0 if type(value) in (int, float) else value)
        for name, value in named
        if isinstance(value, kinds)
    )


class Watch:
    """A block as it was on trial. `between` are the modules that take or return split activations."""

    def __init__(self, block: nn.Module, between: Iterable[nn.Module]) -> None:
        self._names = {module: name for name, module in block.named_modules()}
        self._switches = {module: _switches(module) for module in self._names}
        self.between = dict.fromkeys(between)

    def finding(self) -> str | None:
        """Why the activations cannot stay split in this call."""
        if has_users_hooks(None):
            return "a hook on all modules would see only this rank's share of them"
        for module in self.between:
            if has_users_hooks(module):
                name = self._names.get(module, type(module).__name__)
                return f"a hook on {name!r} would see only this rank's share of them"
        for module, before in self._switches.items():
            if (now := _switches(module)) != before:
                changed = next(key for key in (*now, *before) if now.get(key) != before.get(key))
                return f"{f'{self._names[module]}.{changed}'.lstrip('.')!r} has changed since its first call"
        return None


def _switches(module: nn.Module) -> dict[str, object]:
    """The children and attributes that may choose a branch. Of a float, only whether it is zero."""
    found: dict[str, object] = dict(module.named_children())
    for name, value in vars(module).items():
        if type(value) in (bool, str, float) and name != "training" and not name.startswith("_"):
            found[name] = value == 0 if type(value) is float else value
    return found
