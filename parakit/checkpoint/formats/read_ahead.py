"""Fetches many boxes at once for a caller that asks for them one by one, from a distant store."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from parakit.checkpoint.io.fetching import UNDER_WAY_BYTES, raw_array
from parakit.checkpoint.io.streams import slabs
from parakit.geometry.box import Box
from parakit.geometry.spec import TensorSpec

Wanted = tuple[str, Box]


class ReadAhead:
    """An expected box is fetched once, with those after it, so a wrong guess at most doubles the bytes."""

    def __init__(self, specs: Mapping[str, TensorSpec], expected: Iterable[Wanted]) -> None:
        self._specs = specs
        self._parts = [(name, part) for name, box in expected for part in slabs(box, specs[name].itemsize)]
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for index, (name, _) in enumerate(self._parts):
            self._by_name[name].append(index)
        self._index_of = {part: index for index, part in enumerate(self._parts)}
        self._unread = {index: box.numel for index, (_, box) in enumerate(self._parts)}
        self._is_fetched = [False] * len(self._parts)
        self._held: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def take(
        self, name: str, box: Box, read: Callable[[Sequence[Wanted]], list[np.ndarray]]
    ) -> np.ndarray | None:
        """The elements of a box, or None if they were not expected or are no longer held."""
        exact = self._index_of.get((name, box))
        with self._lock:
            indices = self._by_name.get(name, ()) if exact is None else [exact]
            overlaps = [(at, self._parts[at][1].intersect(box)) for at in indices if at in self._unread]
            found = [(at, common) for at, common in overlaps if common is not None and common.numel]
            if not found or sum(common.numel for _, common in found) != box.numel:
                return None
            out = raw_array(box.sizes, self._specs[name].itemsize)
            covered = np.zeros(box.sizes if len(found) > 1 else (), bool)
            for index, common in found:
                if not self._is_fetched[index]:
                    self._fetch_from(index, read)
                if index not in self._held:
                    return None
                inside = common.relative_to(box).slices
                out[inside] = self._held[index][common.relative_to(self._parts[index][1]).slices]
                covered[inside if len(found) > 1 else ()] = True
                self._unread[index] -= common.numel
                if self._unread[index] <= 0:
                    del self._held[index], self._unread[index]
            return out if covered.all() else None

    def _fetch_from(self, first: int, read: Callable[[Sequence[Wanted]], list[np.ndarray]]) -> None:
        # What was skipped is kept for a while, since threads ask a little out of order.
        excess = sum(array.nbytes for array in self._held.values()) - UNDER_WAY_BYTES // 2
        for index in list(self._held):
            if excess > 0:
                excess -= self._held.pop(index).nbytes
                del self._unread[index]
        batch, room = list[int](), UNDER_WAY_BYTES
        for index in range(first, len(self._parts)):
            name, box = self._parts[index]
            if not self._is_fetched[index]:
                room -= box.numel * self._specs[name].itemsize
                if room < 0 and batch:
                    break
                batch.append(index)
        for index, array in zip(batch, read([self._parts[index] for index in batch]), strict=True):
            self._held[index], self._is_fetched[index] = array, True
