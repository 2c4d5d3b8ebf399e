"""Ranges of bytes, and when two are worth one request."""

from collections.abc import Iterable, Sequence

Ranges = Sequence[tuple[int, int]]
"""(start, stop) pairs."""

GAP_BYTES = 128 << 10
"""Fetching this much that is not needed takes less time than another request."""


def joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The fewest ascending ranges that cover these, and no gap between them but the short ones."""
    found: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if found and start <= found[-1][1] + GAP_BYTES:
            found[-1] = found[-1][0], max(stop, found[-1][1])
        else:
            found.append((start, stop))
    return found


def length_of(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)
