"""Runs one function on many items at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The results, in order. The caller is one of the threads, so with one of them none is started.

    After a failure or an interrupt no further item is begun, and no thread is left running. Of several
    errors, that of the first item is raised.
    """
    if min(threads, len(items)) <= 1:
        return [work(item) for item in items]
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    queue = iter(range(len(items)))

    def serve() -> None:
        while not errors and (index := next(queue, None)) is not None:
            try:
                results[index] = work(items[index])
            except BaseException as error:
                errors[index if isinstance(error, Exception) else -1] = error

    helpers = []
    try:
        with suppress(RuntimeError):  # An ending program may start no more threads.
            for _ in range(min(threads, len(items)) - 1):
                helpers.append(threading.Thread(target=serve, name="parakit-io", daemon=True))
                helpers[-1].start()
        serve()
        _join(helpers)
    except BaseException as interrupt:
        errors[-1] = interrupt
        _join(helpers)
    if errors:
        raise errors.pop(min(errors))
    return results


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.ident is not None:
            thread.join()
