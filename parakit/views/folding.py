"""Folds the names of repeated layers together."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from parakit.geometry.text import format_ranks

_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")


class Fold(NamedTuple):
    """Names that differ only in their numbers. A part of `parts` is a word, or the numbers found there."""

    parts: tuple[str | tuple[int, ...], ...]
    names: tuple[str, ...]

    @property
    def path(self) -> list[str]:
        return [part if isinstance(part, str) else _name_numbers(part) for part in self.parts]

    @property
    def label(self) -> str:
        return ".".join(self.path)


def fold(kinds: Mapping[str, Hashable]) -> list[Fold]:
    """One Fold for each set of names that are of one kind and differ only in numbers, in first order."""
    groups: dict[Hashable, list[list[str]]] = defaultdict(list)
    for name, kind in kinds.items():
        parts = name.split(".")
        groups[kind, tuple(None if _NUMBER.fullmatch(part) else part for part in parts)].append(parts)
    return [
        Fold(tuple(map(_merge, zip(*members, strict=True))), tuple(map(".".join, members)))
        for members in groups.values()
    ]


def _merge(parts: tuple[str, ...]) -> str | tuple[int, ...]:
    return parts[0] if len(set(parts)) == 1 else tuple(sorted(set(map(int, parts))))


def _name_numbers(numbers: tuple[int, ...]) -> str:
    listed = format_ranks(numbers).removeprefix("ranks ")
    return f"[{listed}]" if len(listed) < 20 else f"[{numbers[0]}, {numbers[1]} … {numbers[-1]}]"
