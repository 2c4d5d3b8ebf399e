"""Tells from their names which files of a folder were written one a rank."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from parakit.checkpoint.stores.storage import DamageError

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")

_RANK = re.compile(r"(?:(?<![a-z])rank[_.-]?|(?<=^consolidated)\.)(\d{1,7})")
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,7})(?=\D*(?:[_-]of[_-]\d+)?\.\w+$)")
_COUNT = re.compile(r"(?:world_size_|[_-]of[_-])(\d{1,7})")


class Series(NamedTuple):
    """`files` are in the order of their `numbers`. A file has several if its name has several ranks."""

    stem: str
    files: list[str]
    numbers: list[tuple[int, ...]]

    def require_complete(self, folder: str) -> None:
        """Raises if the names show that a file is missing."""
        if len(self.numbers[0]) > 1:
            return
        count = _COUNT.search(self.files[0])
        found = {number for (number,) in self.numbers}
        first = 0 if "rank" in self.files[0] or self.stem == "consolidated" else min(1, *found)
        last = max(*found, first + int(count[1]) - 1 if count else 0)
        if len(found) <= last - first:
            absent = next(number for number in range(first, last + 1) if number not in found)
            raise DamageError(
                f"{folder} is an unfinished checkpoint: it has files such as {self.files[0]}, but none with "
                f"the number {absent}. If a save or a copy is under way, wait for it."
            )


def rank_series(names: Iterable[str]) -> list[Series]:
    """The sets of files whose names speak of ranks, as `rank3.pt` and `consolidated.03.pth` do."""
    return _series(names, _RANK)


def names_a_rank(name: str) -> bool:
    return _RANK.search(name) is not None


def numbered_series(names: Iterable[str]) -> list[Series]:
    """The sets of files whose names differ in a number, which may as well be an epoch."""
    return _series(names, _LAST_NUMBER)


def _series(names: Iterable[str], number: re.Pattern[str]) -> list[Series]:
    members = defaultdict(list)
    for name in names:
        if name.endswith(TORCH_SUFFIXES) and not name.startswith(".") and (found := number.search(name)):
            numbers = number.findall(name) if number is _RANK else [found[1]]
            members[number.sub("", name)].append((tuple(map(int, numbers)), name))
    return [
        Series(_stem(rest), [name for _, name in sorted(files)], sorted(numbers for numbers, _ in files))
        for rest, files in sorted(members.items())
        if len(files) > 1 or int((_COUNT.findall(files[0][1]) or [1])[0]) > 1
    ]


def _stem(name: str) -> str:
    """ "optim" for "optim_world_size_8_.pt"."""
    return _COUNT.sub("", name.rpartition("/")[2].rpartition(".")[0]).strip("_-.")
