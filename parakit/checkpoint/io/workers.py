"""How many threads a rank may use, and what tells ranks that share a machine."""

from __future__ import annotations

import math
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

from xxhash import xxh32_intdigest

from parakit.tensors.cores import usable_cores

MOST_THREADS = 8
"""More than these wait for memory, or for each other's turn in the interpreter."""
_WORTH_A_THREAD = 128 << 10  # On smaller pieces most of the time is Python's, where threads only take turns.


def host_id() -> int:
    return xxh32_intdigest(os.fsencode(socket.gethostname())) >> 1


def cores_id() -> int:
    """Equal for the processes of a host that may run on the same cores."""
    return xxh32_intdigest(repr(sorted(usable_cores())).encode())


def thread_count(sharers: int = 1) -> int:
    """The threads for a process that shares its cores with `sharers` - 1 others."""
    return max(1, min(MOST_THREADS, int(min(len(usable_cores()), _quota()) / sharers)))


def threads_for(nbytes: int, count: int, threads: int) -> int:
    """The threads worth using for bytes that come in `count` pieces."""
    return threads if nbytes >= count * _WORTH_A_THREAD else 1


@cache
def _quota() -> float:
    """A container sees all cores of its host, but may use only so many."""
    with suppress(OSError, ValueError):
        allowed, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return allowed / period
    return math.inf
