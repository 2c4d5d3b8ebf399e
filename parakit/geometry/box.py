"""A rectangular part of a tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from parakit.errors import ShardingError

if TYPE_CHECKING:
    import pandas as pd


def whole_numbers(values: Iterable[int], what: str) -> tuple[int, ...]:
    """`values` as a tuple of Python ints, none of them negative."""
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise ShardingError(f"{what} must be a sequence of integers, not {values!r}.") from None
    if numbers and min(numbers) < 0:
        raise ShardingError(f"{what} cannot be negative, but {min(numbers)} is among them.")
    return numbers


@dataclass(frozen=True, slots=True, order=True, init=False)
class Box:
    """The elements from `offsets` up to `offsets + sizes`, in each dim of a tensor.

    >>> box = pk.Box((5, 0), (3, 6))
    >>> box.numel, str(box)
    (18, '[5:8, 0:6]')
    >>> box.intersect(pk.Box((7, 4), (9, 9)))
    Box(offsets=(7, 4), sizes=(1, 2))
    """

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def __init__(self, offsets: Iterable[int], sizes: Iterable[int]) -> None:
        object.__setattr__(self, "offsets", whole_numbers(offsets, "A box's offsets"))
        object.__setattr__(self, "sizes", whole_numbers(sizes, "A box's sizes"))
        if len(self.offsets) != len(self.sizes):
            raise ShardingError(
                f"A box needs one offset and one size for each dim, but has offsets {self.offsets} "
                f"and sizes {self.sizes}."
            )

    @classmethod
    def whole(cls, shape: Iterable[int]) -> Box:
        """The box that covers a tensor of this shape."""
        sizes = tuple(shape)
        return cls((0,) * len(sizes), sizes)

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.sizes)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.sizes)

    @property
    def ends(self) -> tuple[int, ...]:
        """The first index past the box, in each dim."""
        return tuple(map(operator.add, self.offsets, self.sizes))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that cuts this box out of the whole tensor."""
        return tuple(map(slice, self.offsets, self.ends))

    def intersect(self, other: Box) -> Box | None:
        """The elements in both boxes, or None if they share none."""
        if self.ndim != other.ndim:
            raise ShardingError(f"Cannot intersect {self} with {other}: their numbers of dims differ.")
        offsets = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(map(operator.sub, map(min, self.ends, other.ends), offsets))
        return Box(offsets, sizes) if all(size > 0 for size in sizes) else None

    def relative_to(self, outer: Box) -> Box:
        """This box in the coordinates of a box that contains it."""
        return Box(map(operator.sub, self.offsets, outer.offsets), self.sizes)

    def to_frame(self) -> pd.DataFrame:
        """One row a dim."""
        import pandas as pd

        return pd.DataFrame({"offset": self.offsets, "size": self.sizes}).rename_axis("dim")

    def __str__(self) -> str:
        return f"[{', '.join(f'{part.start}:{part.stop}' for part in self.slices)}]"
