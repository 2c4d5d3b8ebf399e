"""A model, a save or a load as the views see it: its tensors, headline facts and costs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints, Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec, shards_of
from parakit.geometry.text import format_bytes, format_count
from parakit.planning.chunks import Source
from parakit.planning.load_plan import LoadPlan, transfer_of
from parakit.planning.matching import Problem, similar_name
from parakit.planning.save_plan import SavePlan
from parakit.planning.transfer import Transfer
from parakit.views.folding import Fold, fold
from parakit.views.scene import Scene, Side, name_mesh
from parakit.views.subjects import Subject


class Survey(ABC):
    """What text, figures and the widget all draw from."""

    kind: str
    title: str
    specs: Mapping[str, TensorSpec]
    ties: Mapping[str, str]
    source: Source | None = None
    problems: Sequence[Problem] = ()

    @abstractmethod
    def scene(self, name: str) -> Scene:
        """One tensor's boxes."""

    @property
    @abstractmethod
    def bytes_by_rank(self) -> dict[str, Ints]:
        """One or two named series, indexed by rank. The last is what the ranks really pay."""

    @abstractmethod
    def bytes_of(self, name: str) -> tuple[int, ...]:
        """One tensor's share of each series, over all ranks."""

    @property
    def meshes(self) -> list[str]:
        """Where the tensors are: one place, or for a load two."""
        return [_name_meshes(self.specs.values())]

    def likeness(self, name: str) -> Hashable:
        """Equal for tensors that may be folded together."""
        return self.specs[name], name in self.ties

    def stored_name(self, name: str) -> str | None:
        """The name that a tensor's chunks go by in `source`, if it has any."""
        if self.source is None or name not in self.source.tensors:
            return None
        return self.source.ties.get(name, name)

    def detail(self, name: str) -> int:
        """How much there is to see in a tensor."""
        return len(shards_of(self.specs[name]).boxes)

    @cached_property
    def folds(self) -> list[Fold]:
        return fold({name: self.likeness(name) for name in self.specs})

    @property
    def facts(self) -> list[tuple[str, str]]:
        """The headline, as (value, what it is)."""
        count = len(self.specs) - len(self.ties)
        facts = [(f"{count:,}", "tensor" if count == 1 else "tensors")]
        facts += [(format_bytes(series.sum()), what) for what, series in self.bytes_by_rank.items()]
        *_, paid = self.bytes_by_rank.values()
        return [*facts, (format_bytes(paid.max(initial=0)), "on the busiest rank")]

    def find(self, tensor: str | None) -> str:
        """The full name for a name or its dotted end. With None, the tensor with most to show."""
        if not self.specs:
            raise ShardingError(f"There is nothing to draw: this {self.title.lower()} has no tensors.")
        if tensor is None:
            names = (folded.names[0] for folded in self.folds)
            return max(names, key=lambda name: (self.detail(name), self.specs[name].nbytes))
        if not isinstance(tensor, str):
            raise ShardingError(f"A tensor is chosen by its name, not by a {type(tensor).__name__}.")
        if tensor in self.specs:
            return tensor
        ending = [name for name in self.specs if name.endswith(f".{tensor}")]
        if len(ending) == 1:
            return ending[0]
        if ending:
            raise ShardingError(f"{len(ending):,} names end in {tensor!r}. Give more of it: {ending[0]!r}.")
        near = similar_name(tensor, list(self.specs))
        hint = f"Did you mean {near!r}?" if near else f"Names look like {next(iter(self.specs))!r}."
        raise ShardingError(f"No tensor is named {tensor!r}. {hint}")

    def worst(self, count: int) -> list[tuple[Fold, list[int]]]:
        """The folded tensors that cost most, with their bytes."""
        rows = [
            (folded, [sum(column) for column in zip(*map(self.bytes_of, folded.names), strict=True)])
            for folded in self.folds
        ]
        rows.sort(key=lambda row: max(row[1]), reverse=True)
        return [row for row in rows if any(row[1])][:count]

    def _bytes_held(self, name: str) -> int:
        shards = shards_of(self.specs[name])
        held = int(shards.boxes.numels @ shards.replica_counts) * self.specs[name].itemsize
        return 0 if name in self.ties else held


class ModelSurvey(Survey):
    kind, title = "model", "Model"
    specs: ModelSpecs

    def __init__(self, specs: ModelSpecs) -> None:
        self.specs, self.ties = specs, specs.ties

    def scene(self, name: str) -> Scene:
        return Scene(name, (Side.held("Shards", self.specs[name]),))

    @cached_property
    def bytes_by_rank(self) -> dict[str, Ints]:
        return {"held": self.specs.bytes_per_rank()}

    def bytes_of(self, name: str) -> tuple[int, ...]:
        return (self._bytes_held(name),)


class SaveSurvey(Survey):
    kind = "save"
    source: Source

    def __init__(self, source: Source) -> None:
        self.source, self.specs, self.ties = source, source.tensors, source.ties
        self.title = "Save plan" if isinstance(source, SavePlan) else "Checkpoint"

    def scene(self, name: str) -> Scene:
        stored_name, spec = self.ties.get(name, name), self.specs[name]
        chunks = self.source.chunks(stored_name)
        sides = Side.held("Held", spec), Side.stored("Written", spec, chunks)
        return Scene(name, sides, Transfer(chunks.boxes, shards_of(spec), spec.itemsize, False), stored_name)

    @cached_property
    def bytes_by_rank(self) -> dict[str, Ints]:
        specs = ModelSpecs(self.specs, ties=self.ties)
        written = np.zeros(specs.world_size, dtype=np.int64)
        stored = Counter((self.source.chunks(name), spec.itemsize) for name, spec in specs.untied().items())
        for (chunks, itemsize), count in stored.items():
            np.add.at(written, chunks.ranks, chunks.boxes.numels * (itemsize * count))
        return {"held": specs.bytes_per_rank(), "written": written}

    def bytes_of(self, name: str) -> tuple[int, ...]:
        return self._bytes_held(name), 0 if name in self.ties else self.specs[name].nbytes


class LoadSurvey(Survey):
    kind, title = "load", "Load plan"
    source: Source

    def __init__(self, plan: LoadPlan) -> None:
        self.plan, self.source, self.ties, self.problems = plan, plan.source, plan.target.ties, plan.problems
        self._troubled = {problem.name: problem.kind for problem in plan.problems}
        saved = self.source.tensors
        unexpected = {
            name: saved[name] for name in self._troubled if name in saved and name not in plan.target
        }
        self.specs = {**plan.target, **unexpected}
        self._read_as = {self.ties.get(name, name): name for name in reversed(plan.stored_names)}
        self._totals: dict[Transfer, tuple[int, int]] = {}

    def scene(self, name: str) -> Scene:
        read_as, sides = self._reading(name), []
        stored_name = self.stored_name(name)
        if stored_name is not None:
            chunks = self.source.chunks(stored_name)
            sides.append(Side.stored("Saved", self.source.tensors[stored_name], chunks))
        if name in self.plan.target:
            sides.append(Side.held("Target", self.plan.target[name]))
        transfer = None if read_as is None else transfer_of(self.plan, read_as)
        return Scene(name, tuple(sides), transfer, stored_name)

    @cached_property
    def bytes_by_rank(self) -> dict[str, Ints]:
        return {"needed": self.plan.bytes_per_rank(), "read": self.plan.bytes_read_per_rank()}

    def bytes_of(self, name: str) -> tuple[int, ...]:
        if name not in self.plan.stored_names:
            return 0, 0
        transfer = transfer_of(self.plan, name)
        if transfer not in self._totals:
            readers = transfer.shards.replica_counts[transfer.shard_of]
            self._totals[transfer] = int(transfer.bytes_needed @ readers), int(transfer.bytes_read @ readers)
        return self._totals[transfer]

    @property
    def meshes(self) -> list[str]:
        return [_name_meshes(self.source.tensors.values()), _name_meshes(self.plan.target.values())]

    def saved_spec(self, name: str) -> TensorSpec | None:
        stored_name = self.stored_name(name)
        return None if stored_name is None else self.source.tensors[stored_name]

    def likeness(self, name: str) -> Hashable:
        return super().likeness(name), self.saved_spec(name), self._troubled.get(name)

    def detail(self, name: str) -> int:
        return len(transfer_of(self.plan, name).pieces) if name in self.plan.stored_names else 0

    def traffic(self, most_bins: int, within: tuple[range, range] | None = None) -> tuple[Ints, list[range]]:
        """The bytes between bins of saving and loading ranks, and the first rank of each bin."""
        within = within or (range(self.plan.source_world_size), range(self.plan.world_size))
        down, across = (1 << max(-(-len(ranks) // most_bins) - 1, 0).bit_length() for ranks in within)
        matrix = self.plan.traffic(ranks_per_bin=(down, across), within=within)
        return matrix, [within[0][::down], within[1][::across]]

    def _reading(self, name: str) -> str | None:
        """The name under which the plan reads this tensor: its own, or one that is tied to it."""
        if name in self.plan.stored_names:
            return name
        return None if name in self._troubled else self._read_as.get(self.ties.get(name, name))

    def stored_name(self, name: str) -> str | None:
        read_as = self._reading(name)
        return super().stored_name(name) if read_as is None else self.plan.stored_names[read_as]


def survey_of(subject: Subject) -> Survey:
    if isinstance(subject, LoadPlan):
        return LoadSurvey(subject)
    return SaveSurvey(subject) if isinstance(subject, Source) else ModelSurvey(subject)


def main_mesh(specs: Iterable[TensorSpec]) -> Mesh | None:
    """The mesh with named axes that holds most of the bytes, if any tensor lies on one."""
    weights: Counter[Mesh] = Counter()
    for spec in specs:
        if spec.layout.is_regular:
            weights[spec.layout.mesh] += spec.nbytes
    return weights.most_common(1)[0][0] if weights else None


def _name_meshes(specs: Iterable[TensorSpec]) -> str:
    specs = list(specs)
    world_size = max((spec.layout.mesh.world_size for spec in specs), default=0)
    mesh = main_mesh(specs)
    whole_world = mesh is not None and mesh.size == world_size > 1
    return name_mesh(mesh) if mesh and whole_world else format_count(world_size, "rank")
