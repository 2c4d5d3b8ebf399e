"""How a model is cut into stages that run one after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import Any, NamedTuple

from parakit.errors import ShardingError


class ScheduleKind(NamedTuple):
    torch_name: str
    stages_per_rank: int  # By default.
    is_fixed: bool  # It takes no other number of stages a rank.
    defers_weights: bool = False
    turns_back: bool = False  # The stages go up the ranks and then down again.


SCHEDULES = {
    "gpipe": ScheduleKind("ScheduleGPipe", 1, True),
    "1f1b": ScheduleKind("Schedule1F1B", 1, True),
    "interleaved": ScheduleKind("ScheduleInterleaved1F1B", 2, False),
    "zero_bubble": ScheduleKind("ScheduleInterleavedZeroBubble", 1, False, defers_weights=True),
    "zero_bubble_v": ScheduleKind("ScheduleZBVZeroBubble", 2, True, defers_weights=True, turns_back=True),
}


@dataclass(frozen=True, repr=False)
class Pipeline:
    """Gives each rank along a mesh axis some of the model's blocks. `forward_backward` runs it.

    Args:
        axis: The mesh axis.
        schedule: "gpipe", "1f1b", "interleaved", "zero_bubble" or "zero_bubble_v".
        microbatches: The parts in which a rank's rows are run. By default, one for each rank of the axis.
        cuts: The name of the first block of each stage after the first. By default the stages are balanced.
        stages_per_rank: For "interleaved", 2 by default, and for "zero_bubble", 1 by default.
        place: For a pattern of modules or parameters outside the blocks, the stage or stages that use them.
            By default that is read from the order in which the model's `forward` names them.

    >>> plan = pk.ShardingPlan(pk.Mesh(pp=2), pipeline=pk.Pipeline("pp", microbatches=4))
    >>> model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    >>> [stage.blocks for stage in plan.resolve(model).stages]
    [('0', '1'), ('2', '3')]
    """

    axis: str
    _: KW_ONLY
    schedule: str = "1f1b"
    microbatches: int | None = None
    cuts: Sequence[str] | None = None
    stages_per_rank: int | None = None
    place: Mapping[str, int | Sequence[int]] | None = None

    def __post_init__(self) -> None:
        settle = partial(object.__setattr__, self)
        if not isinstance(self.axis, str):
            raise ShardingError(
                f"Pipeline needs the name of one axis, as in Pipeline('pp'), not {self.axis!r}."
            )
        if (name := str(self.schedule).lower().replace("-", "_")) not in SCHEDULES:
            names = ", ".join(map(repr, SCHEDULES))
            raise ShardingError(f"There is no schedule {self.schedule!r}. The schedules are: {names}.")
        settle("schedule", name)
        for option in ("microbatches", "stages_per_rank"):
            if (count := getattr(self, option)) is not None and (type(count) is not int or count < 1):
                raise ShardingError(f"`{option}` is a whole number of at least 1, not {count!r}.")
        if self.kind.is_fixed and self.stages_per_rank not in (None, self.kind.stages_per_rank):
            raise ShardingError(
                f"The schedule {name!r} has stages_per_rank={self.kind.stages_per_rank}, not "
                f"{self.stages_per_rank}. 'interleaved' and 'zero_bubble' take any number."
            )
        if self.cuts is not None:
            cuts = (self.cuts,) if isinstance(self.cuts, str) else self.cuts
            if not isinstance(cuts, tuple | list) or not all(isinstance(cut, str) for cut in cuts):
                raise ShardingError(
                    f"`cuts` names the block at which each later stage starts, as in cuts=['layers.4'], not "
                    f"{self.cuts!r}."
                )
            settle("cuts", tuple(cuts))
        if self.place is not None:
            settle("place", _checked_places(self.place))

    @property
    def kind(self) -> ScheduleKind:
        """What the schedule's name stands for."""
        return SCHEDULES[self.schedule]

    def positions(self, ranks: int) -> tuple[int, ...]:
        """For each stage, where it lies along an axis with this many ranks."""
        each = self.stages_per_rank or self.kind.stages_per_rank
        if self.cuts is not None:
            if self.stages_per_rank is None and not self.kind.is_fixed:
                each = max(1, (len(self.cuts) + 1) // ranks)
            if len(self.cuts) + 1 != ranks * each:
                raise ShardingError(
                    f"The schedule {self.schedule!r} over {self.axis}={ranks} has {ranks * each} stages, but "
                    f"{len(self.cuts)} cuts make {len(self.cuts) + 1}. Name {ranks * each - 1}."
                )
        if self.kind.turns_back:
            return (*range(ranks), *reversed(range(ranks)))
        return tuple(range(ranks)) * each

    def __hash__(self) -> int:
        values = (getattr(self, option.name) for option in fields(self))
        return hash(tuple(frozenset(v.items()) if isinstance(v, dict) else v for v in values))

    def __repr__(self) -> str:
        given = ((option, getattr(self, option.name)) for option in fields(self)[1:])
        shown = [f"{option.name}={value!r}" for option, value in given if value != option.default]
        return f"Pipeline({', '.join([repr(self.axis), *shown])})"


def _checked_places(place: Any) -> dict[str, tuple[int, ...]]:
    if isinstance(place, Mapping):
        listed = {
            key: tuple(at) if isinstance(at, tuple | list | range) else (at,) for key, at in place.items()
        }
        if all(isinstance(key, str) and at and {*map(type, at)} == {int} for key, at in listed.items()):
            return listed
    raise ShardingError(
        f"`place` maps names to stages, as in place={{'head': -1, 'scale': (0, 1)}}, not {place!r}."
    )


@dataclass(frozen=True)
class Stage:
    """Blocks that run in a row, and where they lie."""

    position: int  # Along the pipeline's axis.
    blocks: tuple[str, ...]
    others: tuple[str, ...] = ()  # The modules and parameters outside the blocks that it uses.
    cost: int = 0  # The parameters that a row is multiplied by, which is what gets balanced.
