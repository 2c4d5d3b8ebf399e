"""The ways to split one layer."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from parakit.errors import ShardingError
from parakit.geometry.box import whole_numbers


@dataclass(frozen=True, repr=False)
class Colwise:
    """Splits a linear layer's outputs, or an embedding table's columns, along a mesh axis.

    Where a Rowwise layer follows, each rank keeps its own part of the activations between the two.
    Elsewhere, or with `gather=True`, the layer returns its whole output. `parts` gives the widths that a
    fused layer's output is cut into, such as (q, k, v); the usual ones are found without it.

    >>> plan = pk.ShardingPlan(pk.Mesh(tp=2), {"0": pk.Colwise("tp")})
    >>> plan.specs(torch.nn.Sequential(torch.nn.Linear(4, 6)))["0.weight"].boxes(rank=1)
    (Box(offsets=(3, 0), sizes=(3, 4)),)
    """

    axis: str
    _: KW_ONLY
    parts: tuple[int, ...] | None = None
    gather: bool = False

    def __post_init__(self) -> None:
        _check_axis(self)
        if self.parts is not None:
            object.__setattr__(self, "parts", whole_numbers(self.parts, "The widths in `parts`"))

    def __repr__(self) -> str:
        parts = "" if self.parts is None else f", parts={self.parts}"
        return f"Colwise({self.axis!r}{parts}{', gather=True' if self.gather else ''})"


@dataclass(frozen=True, repr=False)
class Rowwise:
    """Splits a linear layer's inputs, or an embedding table's rows, along a mesh axis.

    The ranks' results are summed, so the layer returns its whole output.

    >>> plan = pk.ShardingPlan(pk.Mesh(tp=2), {"0": pk.Rowwise("tp")})
    >>> plan.specs(torch.nn.Sequential(torch.nn.Linear(4, 6)))["0.weight"].boxes(rank=1)
    (Box(offsets=(0, 2), sizes=(6, 2)),)
    """

    axis: str

    def __post_init__(self) -> None:
        _check_axis(self)

    def __repr__(self) -> str:
        return f"Rowwise({self.axis!r})"


@dataclass(frozen=True, repr=False)
class Tablewise:
    """Puts a whole embedding table on one rank.

    >>> plan = pk.ShardingPlan(pk.Mesh(tp=2), {"0": pk.Tablewise(1)})
    >>> plan.specs(torch.nn.Sequential(torch.nn.Embedding(10, 4))).bytes_per_rank().tolist()
    [0, 160]
    """

    rank: int

    def __post_init__(self) -> None:
        if isinstance(self.rank, bool) or not hasattr(self.rank, "__index__") or self.rank < 0:
            raise ShardingError(f"Tablewise needs a rank's number, as in Tablewise(0), not {self.rank!r}.")
        object.__setattr__(self, "rank", int(self.rank))

    def __repr__(self) -> str:
        return f"Tablewise({self.rank})"


Style = Colwise | Rowwise | Tablewise


def _check_axis(style: Colwise | Rowwise) -> None:
    if not isinstance(style.axis, str):
        kind = type(style).__name__
        raise ShardingError(
            f"{kind} needs the name of one mesh axis, as in {kind}('tp'), not {style.axis!r}."
        )
