"""The ways to split one layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.box import whole_numbers
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.text import format_count, format_ranks
from parakit.sharding.plan.expert_kinds import expert_count, expert_obstacle, is_listed, is_stacked
from parakit.sharding.plan.layers import (
    is_linear,
    is_table,
    is_transposed,
    linear_obstacle,
    table_obstacle,
    widths,
)


@dataclass(frozen=True)
class Style:
    """A way to split one layer. A new one is a frozen dataclass that defines `layouts` and `axes`.

    Its parameters are then stored split and made whole while the layer runs. To compute on the pieces
    instead, it also defines `forward`.
    """

    # Which half of an adapter is split along with the layer that it adapts.
    adapter_half: ClassVar[str | None] = None

    def axes(self, mesh: Mesh) -> tuple[str, ...]:
        """The axes along which ranks take part in one call of the layer."""
        raise NotImplementedError

    def layouts(self, name: str, module: nn.Module, mesh: Mesh) -> dict[str, Layout]:
        """The layouts of the module's own parameters that it splits, or a ShardingError that says why not."""
        raise NotImplementedError

    def suits(self, module: nn.Module) -> bool:
        """Whether a wildcard should take this module."""
        return next(module.parameters(recurse=False), None) is not None

    def forward(self, module: nn.Module, mesh: Mesh) -> Callable[..., Any] | None:
        """A forward for the module, whose split parameters are DTensors. None leaves that to `shard`."""
        return None

    def _refuse(self, subject: str, obstacle: str | None) -> None:
        if obstacle is not None:
            raise ShardingError(f"Cannot apply {self} to {subject}: {obstacle}")


@dataclass(frozen=True)
class AlongAxis(Style):
    """Splits a linear layer or a table along one axis."""

    axis: str

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str):
            kind = type(self).__name__
            raise ShardingError(
                f"{kind} needs the name of one mesh axis, as in {kind}('tp'), not {self.axis!r}."
            )

    def axes(self, mesh: Mesh) -> tuple[str, ...]:
        """The style's one axis."""
        return mesh.resolve(self.axis)

    def suits(self, module: nn.Module) -> bool:
        """Whether this is a linear layer or a table."""
        return is_linear(module) or is_table(module)


@dataclass(frozen=True, repr=False)
class Colwise(AlongAxis):
    """Splits a linear layer's outputs, or an embedding table's columns, along a mesh axis.

    Where a Rowwise layer follows, the output keeps its whole shape while each rank holds only its share.
    Elsewhere it is gathered.

    Args:
        axis: The mesh axis.
        parts: The widths that a fused layer's output is cut into, such as (q, k, v). A `split` or a `chunk`
            shows them by itself; slices do not.
        gather: Always return the whole output.
        keep_split: Leave the output split though no Rowwise layer follows, even as the model's result.
            This is for logits, whose cross-entropy needs no gather.
        local: Return this rank's bare share, as a plain and narrower tensor. That is your word that the
            code up to the Rowwise layer is right on a share, as an attention kernel is on some heads.

    >>> plan = pk.ShardingPlan(pk.Mesh(tp=2), {"0": pk.Colwise("tp")})
    >>> plan.specs(torch.nn.Sequential(torch.nn.Linear(4, 6)))["0.weight"].boxes(rank=1)
    (Box(offsets=(3, 0), sizes=(3, 4)),)
    """

    _: KW_ONLY
    parts: tuple[int, ...] | None = None
    gather: bool = False
    keep_split: bool = False
    local: bool = False

    adapter_half = "lora_B"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parts is not None:
            object.__setattr__(self, "parts", whole_numbers(self.parts, "The widths in `parts`"))
        if len(chosen := self._flags()) > 1:
            raise ShardingError(f"Colwise cannot have both {chosen[0]} and {chosen[1]}. Keep one.")

    def layouts(self, name: str, module: nn.Module, mesh: Mesh) -> dict[str, Layout]:
        """The layouts of the weight and the bias, or a ShardingError that says why it cannot be split."""
        if is_table(module):
            self._refuse(f"the table {name!r}", table_obstacle(module))
            for option in ("parts", "keep_split", "local"):
                if getattr(self, option):
                    self._refuse(f"the table {name!r}", f"`{option}` is for linear layers. Leave it out.")
            return {"weight": Layout(mesh, None, self.axis)}
        self._refuse(repr(name), linear_obstacle(module))
        if self.parts is not None and sum(self.parts) != (outputs := widths(module)[1]):
            raise ShardingError(
                f"The parts {self.parts} of {name!r} add up to {sum(self.parts)}, but it has {outputs} "
                "outputs. Give the width of each part."
            )
        rows, columns = Layout(mesh, self.axis), Layout(mesh, None, self.axis)
        bias = {} if getattr(module, "bias", None) is None else {"bias": rows}
        return {"weight": columns if is_transposed(module) else rows, **bias}

    def _flags(self) -> list[str]:
        return [f"{flag}=True" for flag in ("gather", "keep_split", "local") if getattr(self, flag)]

    def __repr__(self) -> str:
        parts = [] if self.parts is None else [f"parts={self.parts}"]
        return f"Colwise({', '.join([repr(self.axis), *parts, *self._flags()])})"


@dataclass(frozen=True, repr=False)
class Rowwise(AlongAxis):
    """Splits a linear layer's inputs, or an embedding table's rows, along a mesh axis.

    The ranks' results are summed, so the layer returns its whole output.

    >>> plan = pk.ShardingPlan(pk.Mesh(tp=2), {"0": pk.Rowwise("tp")})
    >>> plan.specs(torch.nn.Sequential(torch.nn.Linear(4, 6)))["0.weight"].boxes(rank=1)
    (Box(offsets=(0, 2), sizes=(6, 2)),)
    """

    adapter_half = "lora_A"

    def layouts(self, name: str, module: nn.Module, mesh: Mesh) -> dict[str, Layout]:
        """The layout of the weight, or a ShardingError that says why it cannot be split."""
        if not is_table(module):
            self._refuse(repr(name), linear_obstacle(module))
            return {"weight": Layout(mesh, *((self.axis,) if is_transposed(module) else (None, self.axis)))}
        self._refuse(f"the table {name!r}", table_obstacle(module))
        if getattr(module, "mode", None) == "max":
            obstacle = "mode='max' needs all of a bag's rows on one rank. Use Colwise or Tablewise."
            self._refuse(f"the table {name!r}", obstacle)
        return {"weight": Layout(mesh, self.axis)}

    def __repr__(self) -> str:
        return f"Rowwise({self.axis!r})"


@dataclass(frozen=True, repr=False)
class Vocabulary(Rowwise):
    """What Rowwise on an Embedding resolves to in a plan that keeps logits split along the same axis.

    Its lookup is one all-reduce, with no wait for the device, and runs beneath a subclass's own forward.
    """

    def layouts(self, name: str, module: nn.Module, mesh: Mesh) -> dict[str, Layout]:
        self._refuse(f"the table {name!r}", table_obstacle(module, keeps_forward=True))
        return {"weight": Layout(mesh, self.axis)}


@dataclass(frozen=True, repr=False)
class Tablewise(Style):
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

    def axes(self, mesh: Mesh) -> tuple[str, ...]:
        """All of the mesh's axes."""
        if self.rank not in mesh:
            raise ShardingError(
                f"Cannot put a table on rank {self.rank}: {mesh} has only {format_ranks(mesh.ranks)}. Name "
                "one of them."
            )
        return mesh.axis_names

    def suits(self, module: nn.Module) -> bool:
        """Whether this is a table."""
        return is_table(module)

    def layouts(self, name: str, module: nn.Module, mesh: Mesh) -> dict[str, Layout]:
        """The layout of the weight, or a ShardingError that says why it cannot be moved."""
        if not is_table(module):
            raise ShardingError(
                f"{self} is for embedding tables, but {name!r} is a {type(module).__name__}. Use Colwise or "
                "Rowwise on a linear layer."
            )
        self._refuse(f"the table {name!r}", table_obstacle(module))
        self.axes(mesh)
        return {"weight": Layout(Mesh(rank=1).with_ranks([self.rank]))}

    def __repr__(self) -> str:
        return f"Tablewise({self.rank})"


@dataclass(frozen=True, repr=False)
class Expertwise(Style):
    """Gives each rank along an axis some of a layer's experts. Tokens travel to them by all-to-all.

    It goes on a ModuleList or ModuleDict of experts, or on a module that stacks them along dim 0 of its
    parameters, as transformers does. That module's forward takes the tokens, the experts chosen for each and
    their weights, and returns for each token the sum of what each of its choices gives alone.

    Args:
        axis: The mesh axis, or several, such as ("ep", "tp").

    >>> model = torch.nn.Module()
    >>> model.experts = torch.nn.ModuleDict({"a": torch.nn.Linear(4, 4), "b": torch.nn.Linear(4, 4)})
    >>> plan = pk.ShardingPlan(pk.Mesh(ep=2), {"*.experts": pk.Expertwise("ep")}, batch="ep")
    >>> plan.specs(torch.nn.Sequential(model))["0.experts.b.weight"].layout
    Layout(Mesh(ep=1).with_ranks([1]))
    """

    axis: str | tuple[str, ...]

    def __post_init__(self) -> None:
        axes = tuple(self.axis) if isinstance(self.axis, tuple | list) else (self.axis,)
        if not axes or not all(isinstance(axis, str) for axis in axes):
            raise ShardingError(
                f"Expertwise needs the name of a mesh axis, as in Expertwise('ep'), not {self.axis!r}."
            )
        object.__setattr__(self, "axis", axes if len(axes) > 1 else axes[0])

    def axes(self, mesh: Mesh) -> tuple[str, ...]:
        """Those of the style's axes that have several ranks, in the mesh's order."""
        named = mesh.resolve(self.axis)
        return tuple(a for a in mesh.axis_names if a in named and mesh.axis_size(a) > 1) or named[:1]

    def suits(self, module: nn.Module) -> bool:
        """Whether this is a list of modules, or has stacked parameters."""
        return is_listed(module) or is_stacked(module)

    def shares(self, count: int, mesh: Mesh) -> list[int]:
        """How many of `count` experts each rank along the axes has."""
        axes = self.axes(mesh)
        return [Layout(mesh, axes).local_box((count,), rank).sizes[0] for rank in mesh.groups(axes)[0]]

    def layouts(self, name: str, module: nn.Module, mesh: Mesh) -> dict[str, Layout]:
        """Raises a ShardingError unless these experts can be spread. The plan places what is within them."""
        self._refuse(repr(name), expert_obstacle(module))
        count, size = expert_count(module), mesh.axis_size(self.axis)
        if not all(shares := self.shares(count, mesh)):
            fitting = [n for n in range(2, min(count, 2 * size) + 1) if count % n == 0]
            advice = (
                f"Spread them over {' or '.join(map(str, fitting[-3:]))} ranks, or leave"
                if fitting
                else "Leave"
            )
            obstacle = f"{size} ranks would hold {shares} of its {format_count(count, 'expert')}"
            self._refuse(repr(name), f"{obstacle}, and each needs one. {advice} them to fully_shard.")
        return {}

    def __repr__(self) -> str:
        return f"Expertwise({self.axis!r})"
