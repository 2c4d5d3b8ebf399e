"""Which parts of which saved chunks each rank reads in a load."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from parakit.errors import CheckpointError, ShardingError
from parakit.geometry.box import Box
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Ints
from parakit.geometry.spec import ModelSpecs, shards_of
from parakit.geometry.text import format_bytes, format_count
from parakit.planning.chunks import Source
from parakit.planning.matching import Problem, match
from parakit.planning.save_plan import plan_save
from parakit.planning.targets import resolve_target
from parakit.planning.transfer import Transfer

if TYPE_CHECKING:
    import pandas as pd

_MOST_PROBLEMS_LISTED = 40


class Read(NamedTuple):
    """A box of `sizes` that one rank copies from the saved chunk `source` into its shard `target`.

    `source_offsets` and `target_offsets` count from the corners of those two boxes. `chunk` is the
    index of `source` among the tensor's chunks, and `piece` the read's index in its Transfer.
    """

    name: str
    source: Box
    target: Box
    source_offsets: tuple[int, ...]
    target_offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    nbytes: int
    chunk: int
    piece: int


class LoadPlan:
    """What every rank reads to load a checkpoint on a target. `plan_load` makes one.

    `target` has the wanted specs by name, `stored_names` the name in `source` of each one that is read,
    and `problems` whatever does not fit, each with a `kind`, a `name` and a `detail`. Tensors with a problem
    have no reads. `world_size` is the number of ranks that load, and `options` has the keywords with which
    `plan_load(source, target)` gives this plan again.

    >>> saved = {"w": pk.TensorSpec((120,), "float32", pk.Layout(pk.Mesh(dp=4), "dp"))}
    >>> pk.plan_load(saved, pk.Layout(pk.Mesh(dp=3), "dp"))
    <LoadPlan: 1 tensor from 4 ranks to 3; 480 B needed, 720 B read>
    """

    def __init__(
        self,
        source: Source,
        target: ModelSpecs,
        stored_names: dict[str, str],
        problems: list[Problem],
        options: Mapping[str, object] | None = None,
    ) -> None:
        self.options = dict(options or {})
        self.source, self.target, self.stored_names, self.problems = source, target, stored_names, problems
        self.world_size = target.world_size
        self._transfers: dict[str, Transfer] = {}
        shared: dict[Any, Transfer] = {}
        for name, stored_name in stored_names.items():
            spec, boxes = target[name], source.chunks(stored_name).boxes
            itemsize = source.tensors[stored_name].itemsize
            key = (boxes, spec.layout, spec.shape, itemsize)
            if key not in shared:
                shared[key] = Transfer(boxes, shards_of(spec), itemsize, source.checksummed)
            self._transfers[name] = shared[key]

    @property
    def source_world_size(self) -> int:
        """The number of ranks that saved."""
        return max((spec.layout.mesh.world_size for spec in self.source.tensors.values()), default=0)

    def check(self) -> None:
        """Raises a CheckpointError if there are problems. It lists the first, and its `problems` has all."""
        if self.problems:
            count = format_count(len(self.problems), "problem")
            lines = "".join(f"\n  {problem}" for problem in self.problems[:_MOST_PROBLEMS_LISTED])
            if (more := len(self.problems) - _MOST_PROBLEMS_LISTED) > 0:
                lines += f"\n  and {more:,} more. The error's .problems lists them all."
            error = CheckpointError(f"The checkpoint does not fit the target ({count}):{lines}")
            vars(error)["problems"] = list(map(str, self.problems))
            raise error

    def reads(self, rank: int) -> list[Read]:
        """What one rank reads, tensor by tensor.

        Each read copies `sizes` elements, or `nbytes`, of the tensor `name` from the saved chunk `source`
        into the shard `target`. Both are Boxes, from whose corners `source_offsets` and `target_offsets`
        count. `chunk` is the number of `source` among the tensor's chunks.
        """
        found = {transfer: _reads_of(transfer, rank) for transfer in set(self._transfers.values())}
        return [Read(name, *read) for name, transfer in self._transfers.items() for read in found[transfer]]

    def byte_ranges(self, read: Read) -> tuple[tuple[int, int], ...]:
        """The (start, stop) ranges that are fetched for a read, counted from the start of its chunk."""
        return self._transfers[read.name].byte_ranges(read.piece)

    def file_of(self, read: Read) -> str:
        """The file that a read comes from."""
        return self.source.file_of(self.stored_names[read.name], read.chunk)

    def bytes_per_rank(self) -> Ints:
        """The stored bytes that each rank needs, indexed by rank."""
        return self._sum_by_rank(lambda transfer: transfer.bytes_needed)

    def bytes_read_per_rank(self) -> Ints:
        """The bytes that each rank really reads: more where checksum blocks or short gaps reach further."""
        return self._sum_by_rank(lambda transfer: transfer.bytes_read)

    def traffic(
        self, *, ranks_per_bin: tuple[int, int] = (1, 1), within: tuple[range, range] | None = None
    ) -> Ints:
        """The bytes needed, as a matrix of (saving rank, loading rank), or of bins of such ranks.

        `within` keeps only a range of saving ranks and a range of loading ranks.
        """
        savers, loaders = within or (range(self.source_world_size), range(self.world_size))
        row_of = _bins(savers, ranks_per_bin[0], self.source_world_size)
        column_of = _bins(loaders, ranks_per_bin[1], self.world_size)
        # The last row and column collect the ranks outside the window.
        shape = (len(savers[:: ranks_per_bin[0]]) + 1, len(loaders[:: ranks_per_bin[1]]) + 1)
        matrix = np.zeros(shape, dtype=np.int64)
        pairs = Counter((self.source.chunks(self.stored_names[n]), t) for n, t in self._transfers.items())
        for (chunks, transfer), count in pairs.items():
            transfer.add_traffic(matrix, row_of[chunks.ranks], column_of, count)
        return matrix[:-1, :-1]

    def to_frame(
        self, *, by: Literal["read", "rank", "tensor"] = "read", rank: int | None = None
    ) -> pd.DataFrame:
        """One row for each read, each rank or each tensor. `rank` keeps only what that rank reads."""
        import pandas as pd

        if by not in ("read", "rank", "tensor"):
            raise ShardingError(f"by={by!r} is unknown. Use 'read', 'rank' or 'tensor'.")
        if by == "read":
            ranks = range(self.world_size) if rank is None else [rank]
            rows = [self._row(reader, read) for reader in ranks for read in self.reads(reader)]
            columns = ["rank", "name", "source_rank", "source", "target", "source_offsets", "target_offsets"]
            return pd.DataFrame(rows, columns=[*columns, "sizes", "bytes", "bytes_read"])
        chosen = slice(None) if rank is None else slice(rank, rank + 1)
        totals = {
            transfer: np.stack(
                [
                    transfer.sum_by_rank(per_piece, self.world_size)[chosen]
                    for per_piece in (
                        np.ones_like(transfer.chunk_of),
                        transfer.bytes_needed,
                        transfer.bytes_read,
                    )
                ],
                axis=1,
            )
            for transfer in set(self._transfers.values())
        }
        columns = ["reads", "bytes", "bytes_read"]
        if by == "tensor":
            sums = {transfer: table.sum(axis=0).tolist() for transfer, table in totals.items()}
            names = pd.Index(list(self._transfers), name="name")
            return pd.DataFrame([sums[transfer] for transfer in self._transfers.values()], names, columns)
        index = pd.RangeIndex(self.world_size, name="rank")[chosen]
        table = np.zeros((len(index), len(columns)), dtype=np.int64)
        for transfer, count in Counter(self._transfers.values()).items():
            table += totals[transfer] * count
        return pd.DataFrame(table, index, columns)

    def _row(self, rank: int, read: Read) -> tuple[Any, ...]:
        writer = int(self.source.chunks(self.stored_names[read.name]).ranks[read.chunk])
        fetched = int(self._transfers[read.name].bytes_read[read.piece])
        place = (str(read.source), str(read.target), read.source_offsets, read.target_offsets, read.sizes)
        return (rank, read.name, writer, *place, read.nbytes, fetched)

    def _sum_by_rank(self, per_piece: Callable[[Transfer], Ints]) -> Ints:
        totals = np.zeros(self.world_size, dtype=np.int64)
        for transfer, count in Counter(self._transfers.values()).items():
            totals += transfer.sum_by_rank(per_piece(transfer), self.world_size) * count
        return totals

    def __repr__(self) -> str:
        problems = f"{format_count(len(self.problems), 'problem')}, see .problems; " if self.problems else ""
        return (
            f"<LoadPlan: {problems}{format_count(len(self._transfers), 'tensor')} from "
            f"{format_count(self.source_world_size, 'rank')} to {self.world_size:,}; "
            f"{format_bytes(self.bytes_per_rank().sum())} needed, "
            f"{format_bytes(self.bytes_read_per_rank().sum())} read>"
        )


def transfer_of(plan: LoadPlan, name: str) -> Transfer:
    """All overlaps of one tensor's chunks and shards, as arrays."""
    if name in plan._transfers:
        return plan._transfers[name]
    ties = plan.target.ties
    for other, transfer in plan._transfers.items():
        if ties.get(other, other) == ties.get(name, name):
            return transfer
    reason = next((p.detail for p in plan.problems if p.name == name), "is not in the target")
    raise ShardingError(f"The plan reads nothing for {name!r}: it {reason}.")


def _bins(window: range, width: int, world_size: int) -> Ints:
    """The bin of each rank of a world; the one after the last for ranks outside the window."""
    places = np.arange(world_size) - window.start
    return np.where((places >= 0) & (places < len(window)), places // width, len(window[::width]))


def _reads_of(transfer: Transfer, rank: int) -> list[tuple[Any, ...]]:
    """The fields of a rank's Reads, after the name."""
    reads: list[tuple[Any, ...]] = []
    for shard in transfer.shards.held_by(rank).tolist():
        target, pieces = transfer.shards.boxes[shard], transfer.pieces_of(shard)
        part = slice(pieces.start, pieces.stop)
        chunks = transfer.chunk_of[part]
        reads += zip(
            transfer.chunks.take(chunks),
            [target] * len(pieces),
            map(tuple, transfer.in_chunk.offsets[part].tolist()),
            map(tuple, transfer.in_shard.offsets[part].tolist()),
            map(tuple, transfer.pieces.sizes[part].tolist()),
            transfer.bytes_needed[part].tolist(),
            chunks.tolist(),
            pieces,
            strict=True,
        )
    return reads


def plan_load(
    source: Source | Mapping[str, object],
    target: Layout | Mapping[str, object],
    *,
    cast: bool = False,
    keys: Collection[str] | None = None,
) -> LoadPlan:
    """Plans a load, for any world size and without processes. `load` runs this same plan.

    `source` is an opened checkpoint, a save plan, or the specs that would be saved. `target` is specs by
    name; or one Layout for every tensor, where those with too few dims are replicated and a PerRank's stay
    with their rank; or a model's specs under its key, `{"model": plan.specs(model)}`, where optimizer state
    follows its parameter.

    What does not fit is listed in the plan's `problems`, and `check()` raises it. `cast` allows dtypes
    that lose precision. `keys` limits the saved names that count as unexpected to those under these keys.

    >>> saved = {"w": pk.TensorSpec((120,), "float32", pk.Layout(pk.Mesh(dp=4), "dp"))}
    >>> plan = pk.plan_load(saved, pk.Layout(pk.Mesh(dp=3), "dp"))
    >>> [(read.source_offsets, read.target_offsets, read.sizes) for read in plan.reads(1)]
    [((10,), (0,), (20,)), ((0,), (20,), (20,))]
    """
    if not isinstance(source, Source | Mapping):
        raise ShardingError(
            f"plan_load starts from specs or an opened checkpoint, not a {type(source).__name__}. "
            "For a path, pass pk.open_checkpoint(path)."
        )
    if not isinstance(source, Source):
        source = plan_save(source)
    specs, model_keys = resolve_target(source, target)
    keys = model_keys if keys is None else list(keys)
    options = ({"cast": True} if cast else {}) | ({} if keys is None else {"keys": keys})
    return LoadPlan(source, specs, *match(source, specs, keys, cast), options)
