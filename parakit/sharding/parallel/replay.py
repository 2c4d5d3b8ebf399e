"""Lets a second call find its arguments as the first did, though calls change them, as a key-value cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor

# How far into the arguments to look.
_DEPTH = 6


class Replay:
    """The contents of the lists, dicts and plain objects among some arguments. No tensor is copied."""

    def __init__(self, arguments: Any) -> None:
        self._before = [(each, each.copy()) for each in _containers(arguments)]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Within it they are as they were. Whatever is done to them there is undone."""
        now = [(each, each.copy()) for each, _ in self._before]
        try:
            _restore(self._before)
            yield
        finally:
            _restore(now)


def _containers(arguments: Any) -> Iterator[Any]:
    level, seen = [arguments], set()
    for _ in range(_DEPTH):
        level, above = [], level
        for value in above:
            if isinstance(value, Tensor | ModuleType) or callable(value) or id(value) in seen:
                continue
            seen.add(id(value))
            inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
            if type(inner) in (list, dict):
                yield inner
            level += inner.values() if isinstance(inner, dict) else inner


def _restore(states: list[tuple[Any, Any]]) -> None:
    for container, contents in states:
        if isinstance(container, list):
            container[:] = contents
        else:
            container.update(contents)
            for key in container.keys() - contents.keys():
                del container[key]
