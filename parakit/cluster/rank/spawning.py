"""Lets a spawned process, such as a DataLoader's worker, use what was defined in a cell."""

from __future__ import annotations

import io
import multiprocessing.context
import pickle
import sys
from types import FunctionType
from typing import Any

import cloudpickle


def reduce_definition(_: pickle.Pickler, value: Any) -> Any:
    """Sends a cell's class or function by value to a process that is being spawned, which has no cells."""
    if not _is_from_a_cell(value) or multiprocessing.context.get_spawning_popen() is None:
        return NotImplemented
    file = io.BytesIO()
    pickler = _NotingPickler(file)
    pickler.dump(value)
    pickler.dump(list(pickler.definitions))
    return _define, (file.getvalue(),)


def _is_from_a_cell(value: Any) -> bool:
    return isinstance(value, type | FunctionType) and value.__module__ == "__main__"


class _NotingPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if _is_from_a_cell(value):
            self.definitions.append(value)
        return super().reducer_override(value)


def _define(data: bytes) -> Any:
    """The definitions get their names here too, so that this process can send their instances back."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for definition in unpickler.load():
        vars(sys.modules["__main__"]).setdefault(definition.__qualname__, definition)
    return value
