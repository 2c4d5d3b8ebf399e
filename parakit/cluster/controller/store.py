"""The key-value store of the ranks' process groups, kept in the notebook so that no port or file holds it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Reply = Callable[[Any], None]


class KeyStore:
    """Serves the methods of a `torch.distributed.Store`. Those that wait answer once their keys are set."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiting: list[tuple[list[str], Reply]] = []

    def serve(self, method: str, arguments: tuple[Any, ...], reply: Reply) -> None:
        if method == "fetch":
            self._waiting.append((arguments[0], reply))
        else:
            reply(getattr(self, f"_{method}")(*arguments))
        waiting, self._waiting = self._waiting, []
        for keys, answer in waiting:
            if self._check(keys):
                answer([self._values[key] for key in keys])
            else:
                self._waiting.append((keys, answer))

    def _set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def _add(self, key: str, amount: int) -> int | None:
        """None if the key holds something else than a number."""
        try:
            total = int(self._values.get(key, b"0")) + amount
        except ValueError:
            return None
        self._values[key] = b"%d" % total
        return total

    def _compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self._values.get(key, b"") == expected:
            self._values[key] = desired
        return self._values.get(key, expected)

    def _check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def _delete(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def _count(self) -> int:
        return len(self._values)
