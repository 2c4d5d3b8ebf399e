"""The CPU cores that this process may run on."""

from __future__ import annotations

import os


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
