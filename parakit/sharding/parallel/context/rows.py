"""Between an activation that may be split along the sequence and the bare rows that this rank holds of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.activations.layouts import Cut, Part, Peers, Role
from parakit.sharding.parallel.activations.tensor import ContextTensor, SplitTensor, layout_along
from parakit.sharding.parallel.pieces import working_piece
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.sequences import splitting_axes
from parakit.sharding.plan.styles import Colwise
from parakit.tensors.groups import process_group


class Groups(NamedTuple):
    """The names of a plan's process groups, which compiled code can take as constants."""

    context: str | None = None
    tensor: str | None = None
    sequence: str | None = None

    @staticmethod
    def of(plan: PlanOptions) -> Groups:
        context, sequence = splitting_axes(plan)
        axes = {style.axis for style in plan.styles.values() if isinstance(style, Colwise)}
        axes = {axis for axis in axes.difference(plan.batch_axes) if plan.mesh.axis_size(axis) > 1}
        tensor = sequence or min(axes, default=None)
        return Groups(
            *(axis and process_group(plan.mesh, axis).group_name for axis in (context, tensor, sequence))
        )

    def peers(self, role: Role) -> Peers | None:
        if role == "context":
            return None if self.context is None else Peers.named(self.context, role, self.tensor)
        return None if self.sequence is None else Peers.named(self.sequence, role)


def sequence_cut(peers: Peers | None, positions: Sequence[int], dim: int | None) -> Cut | None:
    """The cut of a tensor with these dims before its features. None if a rank would get no position."""
    if peers is None or dim is None or not positions:
        return None
    dim = min(dim, len(positions) - 1)
    return Cut.even(peers, dim, positions[dim]) if positions[dim] >= peers.size else None


def _row_cut(x: Tensor, kind: type[SplitTensor]) -> Cut | None:
    """A cut of the sequence that leaves each rank some rows, and their features whole."""
    cut = layout_along(x, kind)
    is_usable = isinstance(cut, Cut) and cut.peers.splits_sequence and min(cut.held) > 0
    return cut if is_usable and cut.dim < x.ndim - 1 and x.numel() > 0 else None


class ContextRows(NamedTuple):
    """How a layer's input lies along the context axis, if it does. Its output will lie alike."""

    cut: Cut | None = None
    size: int = 0

    @staticmethod
    def of(x: Tensor) -> ContextRows:
        cut = _row_cut(x, ContextTensor)
        return ContextRows() if cut is None else ContextRows(cut, x.shape[cut.dim])

    @property
    def grad_scale(self) -> int:
        """A parameter gets one term of its gradient from these rows, and the data axes take the mean."""
        return 1 if self.cut is None else self.cut.peers.size

    def take(self, x: Tensor, *, is_saved: bool = False) -> Tensor:
        """This rank's rows, which may be split along the tensor axis."""
        if self.cut is not None:
            return edges.to_share(x, self.cut, is_saved=is_saved)
        return edges.whole(x) if isinstance(x, ContextTensor) else x

    def wrap(self, local: Tensor) -> Tensor:
        return local if self.cut is None else edges.from_share(local, self.cut, self.size)


@dataclass(frozen=True)
class Dealt:
    """A cut of a dim of some size, without its process group."""

    dim: int
    size: int
    parts: tuple[Part, ...]
    repeats: int


@dataclass(frozen=True)
class RowLayout:
    """How bare rows lie in their activation. It holds on any rank with the same place on both axes."""

    context: Dealt | None = None
    sequence: Dealt | None = None  # Within the share along the context axis.


def bare_rows(x: Tensor) -> tuple[Tensor, RowLayout]:
    """This rank's positions of any tensor, plain and with all their features. Do not write to them."""
    levels: list[Dealt | None] = []
    for kind in (ContextTensor, SplitTensor):
        if (cut := _row_cut(x, kind)) is None:
            levels.append(None)
            x = edges.whole(x) if isinstance(x, kind) else x
        else:
            levels.append(Dealt(cut.dim, int(x.shape[cut.dim]), cut.parts, int(cut.repeats)))
            x = edges.to_share(x, cut)
    return x, RowLayout(*levels)


def with_layout(local: Tensor, layout: RowLayout, plan: PlanOptions) -> Tensor:
    """The activation of which these are this rank's rows. Dims after the split one may have changed."""
    for peers, dealt in reversed(_levels(layout, plan)):
        local = edges.from_share(local, Cut(peers, dealt.dim, dealt.parts, dealt.repeats), dealt.size)
    return local


def for_rows(param: Tensor, layout: RowLayout, plan: PlanOptions) -> Tensor:
    """A plain parameter to compute with on bare rows, whose gradient is then what the data axes expect."""
    for peers, _ in _levels(layout, plan):
        param = working_piece(param, peers.size, None) if peers.is_outer else edges.fan_out(param, peers)
    return param


def summed_over_rows(local: Tensor, layout: RowLayout, plan: PlanOptions) -> Tensor:
    """The sum of a value that each rank has computed from its bare rows, as a plain tensor."""
    for peers, _ in reversed(_levels(layout, plan)):
        local = edges.summed_plainly(local, peers)
    return local


def _levels(layout: RowLayout, plan: PlanOptions) -> list[tuple[Peers, Dealt]]:
    if layout == RowLayout():
        return []
    groups = Groups.of(plan)
    levels = ((groups.peers("context"), layout.context), (groups.peers("sequence"), layout.sequence))
    return [(peers, dealt) for peers, dealt in levels if peers is not None and dealt is not None]
