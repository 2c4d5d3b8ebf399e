"""Ranks that agree through the store, so that a save can go on behind training's collectives."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence

import msgspec

from parakit.checkpoint.agreement.peers import Outcome, Peers
from parakit.errors import CheckpointError
from parakit.tensors.compat.state import default_store

SILENCE_SECONDS = 60.0
"""A rank whose thread gives no sign of life for this long counts as lost. Slow writing is no silence."""
_BEATS_PER_SILENCE = 15
_MOST_VALUE_BYTES = 4 << 20  # TCPStore refuses large values.


class StorePeers(Peers):
    """Ranks that meet once, in the default store. It is only polled, so training's collectives never wait."""

    def __init__(self, members: Sequence[int], save_id: str) -> None:
        super().__init__(members)
        self._prefix = f"parakit/save/{save_id}"
        self._has_lost_a_rank = False
        if self.world_size > 1:
            self._store = default_store()

    def beat(self, worker: threading.Thread) -> None:
        """Gives signs of life for as long as the worker runs."""
        key = f"{self._prefix}/alive/{self.rank}"
        try:
            while True:
                worker.join(SILENCE_SECONDS / _BEATS_PER_SILENCE)
                if not worker.is_alive():
                    break
                self._store.add(key, 1)
            self._store.delete_key(key)
        except RuntimeError:  # The store is gone, which the worker reports.
            pass

    def gather(self, data: bytes) -> list[bytes]:
        if self.rank:
            self._put(f"report/{self.rank}", data)
            return []
        reports = [data]
        for rank in range(1, self.world_size):
            report = self._take(f"report/{rank}", rank)
            if report is None:
                self._has_lost_a_rank = True
                silent = f"It gave no sign of life for {SILENCE_SECONDS:g} s."
                return [*reports, msgspec.msgpack.encode(Outcome(None, silent))]
            reports.append(report)
            self._delete(f"report/{rank}", report)
        return reports

    def broadcast(self, data: bytes) -> bytes:
        received = f"{self._prefix}/received"
        if self.rank:
            verdict = self._take("verdict", 0)
            if verdict is None:
                raise CheckpointError(
                    f"Rank {self.members[0]} gave no sign of life for {SILENCE_SECONDS:g} s, so this save "
                    "may not have been committed. Whichever checkpoint is on disk is whole."
                )
            self._store.add(received, 1)
            return verdict
        self._put("verdict", data)
        # The store may live in this process, which must not end before the others have their answer.
        deadline = time.monotonic() + (1 if self._has_lost_a_rank else SILENCE_SECONDS)
        for now in self._polls():
            if self._store.add(received, 0) == self.world_size - 1:
                self._delete("verdict", data)
                self._store.delete_key(received)
                break
            if now > deadline:
                break
        return data

    def _put(self, name: str, data: bytes) -> None:
        starts = range(0, len(data), _MOST_VALUE_BYTES)
        for part, start in enumerate(starts):
            self._store.set(f"{self._prefix}/{name}/{part}", data[start : start + _MOST_VALUE_BYTES])  # type: ignore[arg-type]
        self._store.set(f"{self._prefix}/{name}", str(len(starts)))

    def _take(self, name: str, sender: int) -> bytes | None:
        """What a rank puts under this name, or None if it falls silent first."""
        key, beats, last_sign, last_look = f"{self._prefix}/{name}", 0, time.monotonic(), time.monotonic()
        for now in self._polls():
            if self._store.check([key]):
                break
            if now - last_look > SILENCE_SECONDS / _BEATS_PER_SILENCE:
                seen, last_look = self._store.add(f"{self._prefix}/alive/{sender}", 0), now
                if seen != beats:
                    beats, last_sign = seen, now
                elif now - last_sign > SILENCE_SECONDS:
                    return None
        return b"".join(self._store.get(f"{key}/{part}") for part in range(int(self._store.get(key))))

    def _delete(self, name: str, data: bytes) -> None:
        for part in range(-(-len(data) // _MOST_VALUE_BYTES)):
            self._store.delete_key(f"{self._prefix}/{name}/{part}")
        self._store.delete_key(f"{self._prefix}/{name}")

    def _polls(self) -> Iterator[float]:
        """The time, at growing intervals that keep a large world from flooding its store."""
        pause, longest = 0.001, max(0.02, self.world_size / 5000)
        while True:
            yield time.monotonic()
            time.sleep(pause)
            pause = min(pause * 1.5, longest)
