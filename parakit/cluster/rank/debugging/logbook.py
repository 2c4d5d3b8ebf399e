"""What `pk.log` has recorded on this rank, until another thread sends it."""

from __future__ import annotations

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

import torch

from parakit.cluster.log import print_row
from parakit.cluster.protocol.debugging import Logged, LogRow
from parakit.cluster.rank.interrupts import atomic
from parakit.cluster.rank.link import Link


class Logbook:
    def __init__(self, link: Link) -> None:
        self._link, self._sending = link, threading.Lock()
        # Each row with the events after which its values have arrived from a GPU.
        self._rows: deque[tuple[LogRow, list[Any]]] = deque()

    def add(self, step: int, values: dict[str, Any]) -> None:
        if self._link.is_forked:
            print_row(step, values)
            return
        copied = []
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                values[name] = value.to("cpu", non_blocking=True)
                copied.append(torch.cuda.current_stream(value.device).record_event())
        self._rows.append((LogRow(step, time.time(), values), copied))

    @atomic
    def send(self, *, wait: bool) -> None:
        """Sends the rows whose values have arrived or, with `wait`, all."""
        with self._sending:
            rows = []
            for _ in range(len(self._rows)):
                row, copied = self._rows[0]
                with suppress(RuntimeError):  # After a CUDA error the values never come.
                    if not wait and not all(event.query() for event in copied):
                        break
                    for event in copied:
                        event.synchronize()
                    rows.append(_with_numbers(row) if copied else row)
                self._rows.popleft()
            if rows:
                self._link.send(Logged(rows))


def _with_numbers(row: LogRow) -> LogRow:
    tensors = {name: value for name, value in row.values.items() if isinstance(value, torch.Tensor)}
    return row._replace(values=row.values | {name: value.item() for name, value in tensors.items()})
