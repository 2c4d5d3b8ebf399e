"""Tensors and models described without their values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parakit.errors import ShardingError
from parakit.geometry.box import Box, whole_numbers
from parakit.geometry.dtypes import ITEMSIZES, dtype_name
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Axes, Ints
from parakit.geometry.shards import Shards, shards_under
from parakit.geometry.text import format_bytes, format_count

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, slots=True, init=False, repr=False)
class TensorSpec:
    """A tensor's shape, dtype and layout. `partial` names the axes that still await a reduction.

    >>> spec = pk.TensorSpec((10, 6), torch.float32, pk.Layout(pk.Mesh(dp=4), "dp"))
    >>> spec.dtype, spec.nbytes, spec.bytes_per_rank().tolist()
    ('float32', 240, [72, 72, 72, 24])
    """

    shape: tuple[int, ...]
    dtype: str
    layout: Layout
    partial: tuple[str, ...]

    def __init__(self, shape: Sequence[int], dtype: object, layout: Layout, *, partial: Axes = ()) -> None:
        if not isinstance(layout, Layout):
            raise ShardingError(f"A TensorSpec needs a Layout, such as Layout(mesh), not {layout!r}.")
        object.__setattr__(self, "shape", whole_numbers(shape, "A shape's sizes"))
        object.__setattr__(self, "dtype", dtype_name(dtype))
        object.__setattr__(self, "layout", layout)
        object.__setattr__(self, "partial", layout.mesh.resolve(partial) if partial else ())
        layout.check(self.shape)
        if self.nbytes >= 2**63 or max(self.shape, default=0) >= 2**63:
            raise ShardingError(f"A tensor of shape {self.shape} has more bytes than 64 bits can count.")
        for axis in self.partial:
            if axis not in layout.replicated_axes:
                raise ShardingError(f"Axis {axis!r} cannot await a reduction: {layout} splits along it.")

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return ITEMSIZES[self.dtype]

    @property
    def numel(self) -> int:
        """The elements of the whole tensor."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the whole tensor."""
        return self.numel * self.itemsize

    def boxes(self, rank: int) -> tuple[Box, ...]:
        """The boxes that a rank holds."""
        return self.layout.boxes(self.shape, rank)

    def bytes_per_rank(self) -> Ints:
        """The bytes that each rank holds, indexed by rank."""
        shards = shards_of(self)
        return shards.sum_by_rank(shards.boxes.numels * self.itemsize, self.layout.mesh.world_size)

    def to_frame(self) -> pd.DataFrame:
        """One row for each box of each rank."""
        frame = self.layout.to_frame(self.shape)
        return frame.assign(bytes=frame["elements"] * self.itemsize)

    def __repr__(self) -> str:
        partial = f", partial={self.partial}" if self.partial else ""
        return f"TensorSpec({self.shape}, {self.dtype!r}, {self.layout}{partial})"


def shards_of(spec: TensorSpec) -> Shards:
    """The boxes of all ranks at once."""
    return shards_under(spec.layout, spec.shape)


class ModelSpecs(dict[str, TensorSpec]):
    """Specs by name, as in a `state_dict`, that also know which entries are ties, buffers or frozen.

    `ties` maps each further name of a shared tensor to its first name, so its bytes count once.

    >>> spec = pk.TensorSpec((8, 4), "float32", pk.Layout(pk.Mesh(dp=2), "dp"))
    >>> specs = pk.ModelSpecs({"embed": spec, "head": spec}, ties={"head": "embed"})
    >>> specs.bytes_per_rank().tolist()
    [64, 64]
    """

    def __init__(
        self,
        specs: Mapping[str, TensorSpec] | None = None,
        *,
        ties: Mapping[str, str] | None = None,
        buffers: Iterable[str] = (),
        frozen: Iterable[str] = (),
    ) -> None:
        super().__init__(specs or {})
        self.ties = dict(ties or {})
        self.buffers = frozenset(buffers)
        self.frozen = frozenset(frozen)

    @classmethod
    def flatten(cls, nested: Mapping[str, object]) -> ModelSpecs:
        """Specs under dotted names, from mappings of specs nested to any depth."""
        if not isinstance(nested, Mapping):
            raise ShardingError(
                f"Expected a mapping of names to TensorSpecs, not a {type(nested).__name__}. "
                "For a model, pass plan.specs(model) or pk.specs_of(model)."
            )
        flat = cls()
        flat._add(nested, "")
        flat.ties = {alias: name for alias, name in flat.ties.items() if alias in flat and name in flat}
        return flat

    def _add(self, nested: Mapping[str, object], prefix: str) -> None:
        if isinstance(nested, ModelSpecs):
            self.ties.update({prefix + alias: prefix + name for alias, name in nested.ties.items()})
            self.buffers |= {prefix + name for name in nested.buffers}
            self.frozen |= {prefix + name for name in nested.frozen}
        for key, value in nested.items():
            name = f"{prefix}{key}"
            if isinstance(value, TensorSpec):
                if name in self:
                    raise ShardingError(f"Two specs have the dotted name {name!r}. Rename one.")
                self[name] = value
            elif isinstance(value, Mapping):
                self._add(value, f"{name}.")
            else:
                raise ShardingError(
                    f"{name!r} is a {type(value).__name__}, not a TensorSpec. For a tensor use "
                    "pk.spec_of(tensor); for a model, plan.specs(model) or pk.specs_of(model)."
                )

    @property
    def world_size(self) -> int:
        """The size of the smallest world that contains every layout."""
        return max((spec.layout.mesh.world_size for spec in self.values()), default=0)

    def untied(self) -> dict[str, TensorSpec]:
        """Each tensor once, under its first name."""
        return {name: spec for name, spec in self.items() if name not in self.ties}

    def bytes_per_rank(self) -> Ints:
        """The bytes that each rank holds, indexed by rank."""
        totals = np.zeros(self.world_size, dtype=np.int64)
        for spec, count in Counter(self.untied().values()).items():
            held = spec.bytes_per_rank()
            totals[: len(held)] += held * count
        return totals

    def to_frame(self) -> pd.DataFrame:
        """One row a name."""
        import pandas as pd

        rows = [
            (name, spec.shape, spec.dtype, spec.nbytes, repr(spec.layout), self.ties.get(name, ""))
            for name, spec in self.items()
        ]
        return pd.DataFrame(rows, columns=["name", "shape", "dtype", "bytes", "layout", "tied_to"])

    def __repr__(self) -> str:
        tensors = self.untied()
        total = format_bytes(sum(spec.nbytes for spec in tensors.values()))
        busiest = format_bytes(self.bytes_per_rank().max(initial=0))
        return (
            f"<ModelSpecs: {format_count(len(tensors), 'tensor')}, {total}, on "
            f"{format_count(self.world_size, 'rank')}; at most {busiest} a rank>"
        )
