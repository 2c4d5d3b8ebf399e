"""The tokens that this rank sends to experts, where several ranks work on one input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.collectives import Axis, chunk_sizes
from parakit.sharding.plan.options import PlanOptions


class Rows:
    """Ranks that have the same tokens and different experts each send a part of the tokens."""

    def __init__(self, x: Tensor, plan: PlanOptions, expert_axes: tuple[str, ...]) -> None:
        mesh = plan.mesh
        together = [a for a in mesh.axis_names if a not in plan.batch_axes and mesh.axis_size(a) > 1]
        shared = [axis for axis in together if axis in expert_axes]
        stages = plan.pipeline and plan.pipeline.axis
        self.copied_axes = [axis for axis in together if axis not in (*shared, stages)]
        self._axis = Axis(mesh, shared) if shared else None
        self._sizes = chunk_sizes(len(x), mesh.axis_size(shared))

    def take(self, x: Tensor) -> Tensor:
        """This rank's rows."""
        x = edges.whole(x)
        return self._axis.split(x, 0, self._sizes) if self._axis else x

    def put(self, y: Tensor) -> Tensor:
        """The result for all rows."""
        return self._axis.join(y, 0, self._sizes) if self._axis else y

    def for_split(self, piece: Tensor) -> Tensor:
        """This rank's experts of a parameter, to compute with."""
        return piece

    def for_whole(self, param: Tensor) -> Tensor:
        """A parameter that all experts share, to compute with."""
        return self._axis.fan_out(param) if self._axis else param

    @contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Ranks that work on one input must stay on one stream, however many rows each of them computes."""
        if self._axis is None:
            yield
            return
        states = randomness.branch_off(self._axis.index)
        try:
            yield
        finally:
            randomness.rejoin(states)
