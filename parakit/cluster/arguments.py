"""Checks of what is passed to a Cluster."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from parakit.cluster.protocol.requests import Settings
from parakit.errors import ParakitError

Ranks = int | Iterable[int] | None


def settings_of(world_size: int, device: str, share_gpu: bool, guard: bool, threads: int | None) -> Settings:
    if device not in ("auto", "cpu", "cuda"):
        raise ParakitError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}.")
    if share_gpu and device == "cpu":
        raise ParakitError("share_gpu=True contradicts device='cpu'. Leave one out.")
    threads = None if threads is None else whole_number(threads, "threads")
    return Settings(whole_number(world_size, "world_size"), device, share_gpu, guard, threads)


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ParakitError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


def chosen_ranks(ranks: Ranks, world_size: int) -> tuple[int, ...]:
    everyone = range(world_size)
    if ranks is None:
        return tuple(everyone)
    try:
        chosen = set(map(operator.index, ranks if isinstance(ranks, Iterable) else [ranks]))
    except TypeError:
        chosen = set()
    if not chosen or not chosen <= set(everyone):
        raise ParakitError(f"Cannot run on ranks {ranks!r}: choose from 0 to {world_size - 1}.")
    return tuple(sorted(chosen))


def expression_of(text: str) -> str:
    if not isinstance(text, str):
        raise ParakitError(
            f"Name the ranks' value in a string, as in 'model', not by a {type(text).__name__}."
        )
    return text.strip()
