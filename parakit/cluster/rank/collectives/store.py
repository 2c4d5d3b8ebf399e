"""A torch Store whose values live in the notebook."""

from __future__ import annotations

import itertools
import queue
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from parakit.cluster.protocol.collectives import StoreReply, StoreRequest
from parakit.cluster.rank.link import Link


class LinkStore(dist.Store):
    """Unlike a TCPStore it listens on no port, and unlike a FileStore it leaves no file."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link, self._serials = link, itertools.count()
        self._replies: dict[int, queue.SimpleQueue[Any]] = {}
        link.on(StoreReply, lambda reply: self._replies.pop(reply.serial).put(reply.value))

    def set(self, key: str, value: Any) -> None:
        self._ask("set", key, _as_bytes(value))

    def get(self, key: str) -> bytes:
        return self._ask("fetch", [key])[0]

    def add(self, key: str, amount: int) -> int:
        total = self._ask("add", key, amount)
        if total is None:
            raise dist.DistStoreError(f"The key {key!r} does not hold a number.")
        return total

    def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
        return self._ask("compare_set", key, _as_bytes(expected), _as_bytes(desired))

    def check(self, keys: list[str]) -> bool:
        return self._ask("check", list(keys))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:  # type: ignore[override]
        self._ask("fetch", list(keys), seconds=timeout.total_seconds() if timeout else None)

    def delete_key(self, key: str) -> bool:
        return self._ask("delete", key)

    def num_keys(self) -> int:
        return self._ask("count")

    def clone(self) -> LinkStore:
        return self

    # What torch's C++ looks for.
    deleteKey = delete_key
    getNumKeys = num_keys

    def _ask(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        request = next(self._serials)
        reply = self._replies[request] = queue.SimpleQueue()
        self._link.send(StoreRequest(request, method, arguments))
        try:
            return reply.get(timeout=seconds)
        except queue.Empty:
            raise dist.DistStoreError(f"No rank set {arguments[0]} within {seconds} s.") from None


def _as_bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
