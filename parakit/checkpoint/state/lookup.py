"""Finds saved entries by key, whether they were saved nested or under dotted names."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from parakit.checkpoint.tree.nodes import SEQUENCES, SavedPerRank, TextKeyed, children, join, leaves

ABSENT: Any = object()


def is_container(node: Any) -> bool:
    return isinstance(node, (dict, *SEQUENCES)) and not isinstance(node, SavedPerRank)


class Entries:
    """The children of one saved container."""

    def __init__(self, node: Any) -> None:
        self._exact = node if isinstance(node, dict) else dict(children(node))
        self._inner: dict[str, Entries] = {}

    def find(self, key: Any) -> Any:
        """The child with this key, or with its text as a dotted path; else ABSENT."""
        found = self._exact.get(key, ABSENT)
        if found is not ABSENT:
            return found
        name = str(key)
        if name in self._by_text:
            return self._by_text[name]
        for head in dotted_prefixes(name):
            if is_container(self._by_text.get(head)):
                if head not in self._inner:
                    self._inner[head] = Entries(self._by_text[head])
                found = self._inner[head].find(name[len(head) + 1 :])
                if found is not ABSENT:
                    return found
        # "/" is the character after ".".
        start, stop = (bisect_left(self._sorted, name + mark) for mark in "./")
        below = self._sorted[start:stop]
        return TextKeyed({text[len(name) + 1 :]: self._by_text[text] for text in below}) or ABSENT

    def beyond(self, keys: Collection[Any], path: str) -> Iterator[tuple[str, Any]]:
        """The leaves, by dotted path, that none of these keys leads to."""
        spare = [(key, child) for key, child in self._exact.items() if key not in keys]
        texts = {str(key) for key in keys} if spare else set()
        for key, child in spare:
            for name, leaf in (
                [(str(key), child)] if isinstance(child, SavedPerRank) else leaves(child, str(key))
            ):
                if name not in texts and texts.isdisjoint(dotted_prefixes(name)):
                    yield join(path, name), leaf

    @cached_property
    def _by_text(self) -> dict[str, Any]:
        return {str(key): child for key, child in self._exact.items()}

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._by_text)


def dotted_prefixes(name: str) -> Iterator[str]:
    """ "a" and "a.b" for "a.b.c"."""
    end = name.find(".")
    while end >= 0:
        yield name[:end]
        end = name.find(".", end + 1)


def as_list(node: Any) -> list[Any]:
    """A saved list, which a flat format has under the keys "0", "1" and so on."""
    entries, found = Entries(node), list[Any]()
    while (child := entries.find(len(found))) is not ABSENT:
        found.append(child)
    return found
