"""The thread that moves data for one set of ranks, so that the user's thread never blocks inside gloo."""

from __future__ import annotations

import queue
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch.distributed as dist

from parakit.cluster.rank.threads import start_thread
from parakit.tensors.compat.c10d import stock_group

if TYPE_CHECKING:
    from parakit.cluster.rank.collectives.operations import Operation


class Carrier:
    """Runs operations in the order in which the referee released them, which is the same on all members.

    If gloo fails, the members drop their carriers together: nothing frees a thread that is stuck in it.
    """

    def __init__(
        self, store: dist.Store, rank: int, members: tuple[int, ...], on_failure: Callable[[str], None]
    ) -> None:
        self._queue: queue.SimpleQueue[Operation | None] = queue.SimpleQueue()
        self._retired = False
        start_thread("carrier", self._work, store, members.index(rank), len(members), on_failure)

    def carry(self, operation: Operation) -> None:
        self._queue.put(operation)

    def retire(self) -> None:
        self._retired = True
        self._queue.put(None)

    def _work(self, store: dist.Store, place: int, size: int, on_failure: Callable[[str], None]) -> None:
        try:
            group = stock_group("gloo", store, place, size)
            while self._run_next(group):
                pass
        except Exception as error:
            on_failure(f"{type(error).__name__}: {error}")

    def _run_next(self, group: dist.ProcessGroup) -> bool:
        # A frame of its own, so that the last operation's tensors are let go while the thread idles.
        operation = self._queue.get()
        if operation is None or self._retired:
            return False
        operation.run(group)
        return True
