"""The tokens that this rank sends to experts, where several ranks work on one input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.activations.layouts import Cut
from parakit.sharding.parallel.activations.tensor import ContextTensor
from parakit.sharding.parallel.collectives import Axis, chunk_sizes
from parakit.sharding.parallel.context.rows import Groups, RowLayout, bare_rows, with_layout
from parakit.sharding.parallel.pieces import working_piece
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.sequences import splitting_axes


class Dealing:
    """The axes along which ranks share their tokens out, so that each token is sent once.

    They do not depend on how an input arrives: an expert's gradient comes from the tokens of other ranks,
    whose sequences may have been too short to split.
    """

    def __init__(self, plan: PlanOptions, expert_axes: tuple[str, ...]) -> None:
        mesh, (context, sequence) = plan.mesh, splitting_axes(plan)
        together = [a for a in mesh.axis_names if a not in plan.batch_axes and mesh.axis_size(a) > 1]
        self.plan, self._context, self._expert_axes = plan, context, expert_axes
        self.axes = {a: Axis(mesh, a) for a in together if a in (context, sequence, *expert_axes)}
        stages = plan.pipeline and plan.pipeline.axis
        self.copied_axes = [axis for axis in together if axis not in (*self.axes, stages)]

    def piece(self, param: Tensor, grad_scale: float) -> Tensor:
        """This rank's experts of a parameter, to compute with."""
        terms = self.plan.mesh.axis_size(self._context)  # The data axes take their mean.
        piece = working_piece(param, grad_scale * terms, self.plan.param_dtype)
        return self._fan_out(piece, self._expert_axes)

    def whole(self, param: Tensor) -> Tensor:
        """A parameter that all experts share, to compute with."""
        if self._context is not None:
            param = working_piece(param, self.plan.mesh.axis_size(self._context), None)
        return self._fan_out(param, ())

    def _fan_out(self, param: Tensor, split: tuple[str, ...]) -> Tensor:
        for name, axis in self.axes.items():
            param = param if name in (self._context, *split) else axis.fan_out(param)
        return param

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Ranks that work on one input must stay on one stream, however many rows each of them computes."""
        if not self.axes:
            yield
            return
        states = randomness.branch_off(hash(tuple(axis.index for axis in self.axes.values())) % 2**32)
        try:
            yield
        finally:
            randomness.rejoin(states)


class Rows:
    """This rank's rows of the tokens `x`, and of what goes with them."""

    def __init__(self, x: Tensor, dealing: Dealing) -> None:
        self._plan = plan = dealing.plan
        local, self._layout = bare_rows(x)
        done = (self._layout.context and plan.context, self._layout.sequence and plan.sequence)
        self._cuts: list[tuple[Axis, list[int]]] = []
        for axis in (axis for name, axis in dealing.axes.items() if name not in done):
            self._cuts.append((axis, chunk_sizes(len(local), axis.size)))
            local = axis.split(local, 0, self._cuts[-1][1])
        self.tokens = local

    def take(self, beside: Tensor) -> Tensor:
        local = rows_like(beside, self._layout, self._plan)
        for axis, sizes in self._cuts:
            local = axis.split(local, 0, sizes)
        return local

    def put(self, local: Tensor) -> Tensor:
        """The result for all rows, laid out as the tokens were."""
        for axis, sizes in reversed(self._cuts):
            local = axis.join(local, 0, sizes)
        return with_layout(local, self._layout, self._plan)


def rows_like(x: Tensor, layout: RowLayout, plan: PlanOptions) -> Tensor:
    """The rows of any tensor that lie beside the bare rows of another."""
    if layout == RowLayout():
        return edges.whole(x)
    groups = Groups.of(plan)
    if layout.context is None and isinstance(x, ContextTensor):
        x = edges.whole(x)
    for peers, dealt in (
        (groups.peers("context"), layout.context),
        (groups.peers("sequence"), layout.sequence),
    ):
        if peers is not None and dealt is not None:
            x = edges.to_share(x, Cut(peers, dealt.dim, dealt.parts, dealt.repeats))
    return edges.whole(x)
