"""Ranks arranged on named axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from parakit.errors import ShardingError
from parakit.geometry.box import whole_numbers
from parakit.geometry.text import format_ranks

if TYPE_CHECKING:
    import pandas as pd

Ints = NDArray[np.int64]
Axes = str | Sequence[str] | None

# Plans keep a few numbers for each rank, which at this size come to gigabytes.
MOST_RANKS = 1 << 24


class Mesh:
    """Ranks on named axes, filled in row-major order. It needs no process and no device.

    The axes are keywords, or a dict for names that are no identifiers.

    >>> mesh = pk.Mesh(dp=2, tp=2)
    >>> mesh.coordinate(2), mesh.groups("tp")
    ({'dp': 1, 'tp': 0}, ((0, 1), (2, 3)))
    >>> pk.Mesh(tp=4).with_ranks([2, 3, 0, 1]).coordinate(0)
    {'tp': 2}
    """

    def __init__(self, /, *axes: Mapping[str, int], **sizes: int) -> None:
        if not all(isinstance(named, Mapping) for named in axes):
            given = ", ".join(map(repr, axes))
            raise ShardingError(f"A mesh's axes need names: write Mesh(dp=2, tp=4), not Mesh({given}).")
        sizes = {name: size for named in (*axes, sizes) for name, size in named.items()}
        if not sizes:
            raise ShardingError("A mesh needs at least one axis, as in Mesh(dp=4).")
        for name, size in sizes.items():
            if not isinstance(name, str) or not name:
                raise ShardingError(f"An axis name must be a string that is not empty, not {name!r}.")
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
                raise ShardingError(f"Axis {name!r} needs a whole size of at least 1, not {size!r}.")
        self._axes = {name: int(size) for name, size in sizes.items()}
        self._order: tuple[int, ...] | None = None  # None stands for 0, 1, 2, ...
        self._listed = False

    def with_ranks(self, ranks: Iterable[int]) -> Mesh:
        """The same axes filled with these ranks: any subset of the world, in any order."""
        order = whole_numbers(ranks, "A mesh's ranks")
        if len(order) != self.size:
            raise ShardingError(f"{self} has {self.size} places, but {len(order)} ranks were given.")
        if len(set(order)) != len(order):
            values, counts = np.unique(order, return_counts=True)
            repeated = format_ranks(values[counts > 1].tolist())
            raise ShardingError(f"A rank has one place in a mesh, but {repeated} came more than once.")
        mesh = Mesh(self._axes)
        mesh._order = None if order == tuple(range(self.size)) else order
        mesh._listed = True
        return mesh

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis, from outer to inner."""
        return dict(self._axes)

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The names of the axes, from outer to inner."""
        return tuple(self._axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the axes, from outer to inner."""
        return tuple(self._axes.values())

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self._axes.values())

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """The ranks, in row-major order."""
        return self._order or tuple(range(self.world_size))

    @property
    def in_default_order(self) -> bool:
        """Whether the ranks are 0, 1, 2 and so on."""
        return self._order is None

    @cached_property
    def world_size(self) -> int:
        """The size of the smallest world that contains this mesh. Plans take up to 16,777,216 ranks."""
        size = max(self._order) + 1 if self._order else self.size
        if size > MOST_RANKS:
            raise ShardingError(
                f"Cannot plan for {self}: it takes a world of {size:,} ranks, and the limit is "
                f"{MOST_RANKS:,}. Use a smaller mesh."
            )
        return size

    @cached_property
    def grid(self) -> Ints:
        """The ranks as a read-only array with one dim for each axis."""
        ranks = np.arange(self.world_size) if self._order is None else self._order
        grid = np.asarray(ranks, dtype=np.int64).reshape(self.shape)
        grid.flags.writeable = False
        return grid

    def resolve(self, axes: Axes) -> tuple[str, ...]:
        """None, one axis or several, as a tuple of names that this mesh has."""
        if axes is None:
            return ()
        names = tuple(axes) if isinstance(axes, tuple | list) else (axes,)
        for name in names:
            if not isinstance(name, str) or name not in self._axes:
                valid = ", ".join(map(repr, self._axes))
                raise ShardingError(f"{self} has no axis {name!r}. Its axes are: {valid}.")
        if len(set(names)) != len(names):
            raise ShardingError(f"The axes {names} name one axis twice. Use each once.")
        return tuple(map(str, names))

    def axis_size(self, axes: Axes) -> int:
        """The number of ranks along one axis, or along several together."""
        return math.prod(self._axes[name] for name in self.resolve(axes))

    def coordinate(self, rank: int) -> dict[str, int]:
        """The place of a rank along each axis."""
        if rank not in self:
            raise ShardingError(f"Rank {rank} is not in {self}, which has {format_ranks(self.ranks)}.")
        position, places = self._positions[rank], {}
        for name, size in reversed(self._axes.items()):
            position, places[name] = divmod(position, size)
        return {name: places[name] for name in self._axes}

    def groups(self, axes: Axes) -> tuple[tuple[int, ...], ...]:
        """The sets of ranks that differ only along `axes`, each in its order along them."""
        inner = [self.axis_names.index(name) for name in self.resolve(axes)]
        outer = [index for index in range(len(self._axes)) if index not in inner]
        rows = self.grid.transpose(outer + inner).reshape(-1, self.axis_size(axes))
        return tuple(map(tuple, rows.tolist()))

    def to_frame(self) -> pd.DataFrame:
        """One row a rank, with its place along each axis."""
        import pandas as pd

        ranks = pd.Index(self.ranks, name="rank")
        places = np.indices(self.shape).reshape(len(self.shape), -1).T
        return pd.DataFrame(places, ranks, self.axis_names).sort_index()

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.ranks)}

    @cached_property
    def _hash(self) -> int:
        return hash((tuple(self._axes.items()), self._order))

    def __contains__(self, rank: object) -> bool:
        return rank in self._positions

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Mesh)
            and tuple(self._axes.items()) == tuple(other._axes.items())
            and self._order == other._order
        )

    def __getstate__(self) -> dict[str, Any]:
        # A cached hash of strings is wrong in any other process.
        return {"_axes": self._axes, "_order": self._order, "_listed": self._listed}

    def __repr__(self) -> str:
        if all(name.isidentifier() for name in self._axes):
            text = f"Mesh({', '.join(f'{name}={size}' for name, size in self._axes.items())})"
        else:
            text = f"Mesh({self._axes})"
        if self._order is None:
            return text
        shown = ", ".join(map(str, self._order[:32])) + (", ..." if self.size > 32 else "")
        return f"{text}.with_ranks([{shown}])"


def ranks_were_listed(mesh: Mesh) -> bool:
    """Whether `with_ranks` made a mesh, which tells a subset of the world from a wrong size."""
    return mesh._listed
