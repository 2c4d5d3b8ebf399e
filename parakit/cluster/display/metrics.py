"""What the ranks have recorded with `pk.log`."""

from __future__ import annotations

import threading
from array import array
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from parakit.cluster.protocol.debugging import LogRow

if TYPE_CHECKING:
    import pandas as pd


class Series(NamedTuple):
    """The numbers that one rank has logged under one name."""

    rank: int
    steps: array[int]
    values: Any


class _Table(NamedTuple):
    """Rows with the same names and types. As arrays, a long run takes 8 bytes a number."""

    steps: array[int]
    times: array[float]
    columns: dict[str, Any]


class Metrics:
    """The hub's thread adds to it, and others read it. A `run` is a cell that has logged, counted from 0."""

    def __init__(self) -> None:
        self.version = 0
        self._lock, self._is_new_cell = threading.Lock(), True
        self._runs: list[dict[Any, _Table]] = []

    def begin_cell(self) -> None:
        self._is_new_cell = True

    @property
    def current_run(self) -> int | None:
        """That of the latest cell, if it has logged anything."""
        return None if self._is_new_cell else len(self._runs) - 1

    def add(self, rank: int, rows: list[LogRow]) -> None:
        with self._lock:
            if self._is_new_cell:
                self._runs.append({})
                self._is_new_cell = False
            tables = self._runs[-1]
            for step, time, values in rows:
                key = (rank, *values, *map(type, values.values()))
                if key not in tables:
                    columns = {
                        name: array("d") if type(each) is float else [] for name, each in values.items()
                    }
                    tables[key] = _Table(array("q"), array("d"), columns)
                table = tables[key]
                table.steps.append(step)
                table.times.append(time)
                for name, value in values.items():
                    table.columns[name].append(value)
            self.version += 1

    def series(self, run: int) -> dict[str, list[Series]]:
        """Copies of a run's numbers, by name."""
        found = defaultdict(list)
        with self._lock:
            tables = self._runs[run] if run < len(self._runs) else {}
            for (rank, *_), table in sorted(tables.items(), key=lambda item: item[0][0]):
                for name, column in table.columns.items():
                    if isinstance(column[0], int | float):
                        found[name].append(Series(rank, table.steps[:], column[:]))
        return dict(found)

    def to_frame(self, *, clear: bool = False) -> pd.DataFrame:
        import numpy as np
        import pandas as pd

        with self._lock:
            tables = [
                {"run": run, "step": table.steps[:], "rank": key[0], "time": table.times[:]}
                | {name: column[:] for name, column in table.columns.items()}
                for run, tables in enumerate(self._runs)
                for key, table in sorted(tables.items(), key=lambda item: item[0][0])
            ]
            if clear:  # The numbering goes on, so a cell that is running keeps its chart.
                self._runs = [{} for _ in self._runs]
        empty = {name: np.empty(0, int) for name in ("run", "step", "rank", "time")}
        frame = pd.concat([pd.DataFrame(table) for table in tables or [empty]], ignore_index=True)
        frame = frame.sort_values(["run", "step", "rank", "time"], kind="stable", ignore_index=True)
        return frame.assign(time=pd.to_datetime(frame["time"], unit="s", utc=True))
