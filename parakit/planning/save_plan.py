"""Who writes what in a save."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from parakit.errors import CheckpointError, ShardingError
from parakit.geometry.box import Box
from parakit.geometry.box_array import tiling_fault
from parakit.geometry.mesh import Ints
from parakit.geometry.spec import ModelSpecs, shards_of
from parakit.geometry.text import format_bytes, format_count
from parakit.planning.balance import bytes_written, divide
from parakit.planning.chunks import Chunks, Division, Source, chunks_of

if TYPE_CHECKING:
    import pandas as pd


class Write(NamedTuple):
    """One box that a rank stores: chunk number `chunk` of its tensor, in the rank's file number `slot`."""

    name: str
    box: Box
    chunk: int
    slot: int
    nbytes: int


class SavePlan(Source):
    """Who writes each part of each tensor. `plan_save` makes one.

    `tensors` has the specs by name, `ties` the name that each further name of a shared tensor is stored
    under, `whole` the names that come from their lowest rank, and `world_size` the number of ranks.

    >>> plan = pk.plan_save({"w": pk.TensorSpec((8, 4), "float32", pk.Layout(pk.Mesh(dp=2)))})
    >>> plan
    <SavePlan: 1 tensor, 128 B from 2 ranks that hold 256 B; at most 64 B a rank>
    """

    tensors: ModelSpecs

    def __init__(
        self, tensors: ModelSpecs, divisions: Mapping[str, Division], whole: Collection[str] = ()
    ) -> None:
        self.whole = frozenset(whole)
        self.tensors = tensors
        self.ties = tensors.ties
        self.divisions = divisions
        self.world_size = tensors.world_size

    def chunks(self, name: str) -> Chunks:
        """The chunks that a tensor is stored in: `ranks[i]` writes `boxes[i]`, and `len` counts them."""
        name = self.ties.get(name, name)
        spec = self.tensors[name]
        return chunks_of(spec.layout, spec.shape, self.divisions[name])

    def file_of(self, name: str, chunk: int) -> str:
        """A label for the file of one chunk. Real files get a name that is unique to their save."""
        chunks = self.chunks(name)
        slot = chunks.slots[chunk]
        return (
            f"file {slot + 1} of rank {chunks.ranks[chunk]}"
            if slot
            else f"file of rank {chunks.ranks[chunk]}"
        )

    def writes(self, rank: int) -> list[Write]:
        """What one rank writes: each write has the tensor's `name`, a `box` and its `nbytes`."""
        writes = []
        found: dict[Chunks, list[tuple[Box, int]]] = {}
        for name in self.divisions:
            chunks, itemsize = self.chunks(name), self.tensors[name].itemsize
            if chunks not in found:
                found[chunks] = [(chunks.boxes[index], index) for index in chunks.written_by(rank).tolist()]
            for slot, (box, index) in enumerate(found[chunks]):
                writes.append(Write(name, box, index, slot, box.numel * itemsize))
        return writes

    def bytes_per_rank(self) -> Ints:
        """The bytes that each rank writes, indexed by rank."""
        tensors = ((self.tensors[name], division) for name, division in self.divisions.items())
        return bytes_written(tensors, self.world_size)

    def bytes_held_per_rank(self) -> Ints:
        """The bytes that each rank holds, and would write if replicas were not left out."""
        return self.tensors.bytes_per_rank()

    def to_frame(self, *, by: Literal["write", "rank", "tensor"] = "write") -> pd.DataFrame:
        """One row for each write, each rank or each tensor."""
        import pandas as pd

        if by == "rank":
            columns = {"bytes_held": self.bytes_held_per_rank(), "bytes": self.bytes_per_rank()}
            return pd.DataFrame(columns).rename_axis("rank")
        if by == "tensor":
            frame = self.tensors.to_frame()
            frame = frame[frame.pop("tied_to") == ""].set_index("name")
            return frame.assign(chunks=[len(self.chunks(name)) for name in frame.index])
        if by != "write":
            raise ShardingError(f"by={by!r} is unknown. Use 'write', 'rank' or 'tensor'.")
        rows = [
            (rank, write.name, write.box.offsets, write.box.sizes, write.nbytes)
            for rank in range(self.world_size)
            for write in self.writes(rank)
        ]
        return pd.DataFrame(rows, columns=["rank", "name", "offsets", "sizes", "bytes"])

    def __repr__(self) -> str:
        written = self.bytes_per_rank()
        return (
            f"<SavePlan: {format_count(len(self.divisions), 'tensor')}, {format_bytes(written.sum())} from "
            f"{format_count(self.world_size, 'rank')} that hold "
            f"{format_bytes(self.bytes_held_per_rank().sum())}; "
            f"at most {format_bytes(written.max(initial=0))} a rank>"
        )


def plan_save(specs: Mapping[str, object], *, whole: Collection[str] = ()) -> SavePlan:
    """Plans a save of TensorSpecs by name, for any world size and without processes.

    Every element is written once, and replicas share the work evenly. The tensors named in `whole`,
    and a model's buffers, come from the lowest rank that holds them instead.

    >>> plan = pk.plan_save({"w": pk.TensorSpec((8, 4), "float32", pk.Layout(pk.Mesh(dp=2)))})
    >>> [(write.name, str(write.box)) for write in plan.writes(1)]
    [('w', '[4:8, 0:4]')]
    >>> plan.bytes_per_rank().tolist()
    [64, 64]
    """
    tensors = ModelSpecs.flatten(specs)
    unknown = sorted(set(whole) - set(tensors))
    if unknown:
        raise ShardingError(
            f"whole= takes a list of the specs' dotted names, and {unknown} are not among them."
        )
    stored = tensors.untied()
    for spec, name in {spec: name for name, spec in stored.items() if not spec.layout.is_regular}.items():
        fault = tiling_fault(shards_of(spec).boxes, spec.shape)
        if fault:
            raise CheckpointError(
                f"Cannot save {name!r}: {fault}. Give every element to one box; replicas need equal boxes."
            )
    whole = tensors.buffers.union(whole)
    return SavePlan(tensors, divide(stored, whole, tensors.world_size), whole)
