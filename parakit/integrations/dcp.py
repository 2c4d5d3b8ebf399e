"""A storage writer and a reader with which stock `dcp.save` and `dcp.load` use parakit's format.

They run no collective of their own: DCP carries their plans and results, on whichever group it was given.
"""

from __future__ import annotations

import dataclasses
import io
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from parakit.checkpoint.formats.checkpoint import Checkpoint
from parakit.checkpoint.formats.dcp.export import flatten
from parakit.checkpoint.formats.dcp.metadata import nest
from parakit.checkpoint.formats.layouts import arrange
from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.formats.native.data_file import Content, FileWriter, Piece, pieces_by_slot
from parakit.checkpoint.formats.native.manifest import DataFile, Manifest
from parakit.checkpoint.io.memory import Sinks
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.io.tensor_streams import tensor_stream
from parakit.checkpoint.opening import open_backend
from parakit.checkpoint.state.capture import Capture
from parakit.checkpoint.state.live import examine
from parakit.checkpoint.state.per_rank import PerRank
from parakit.checkpoint.state.requests import Requests
from parakit.checkpoint.stores.storage import PathLike, storage_for
from parakit.checkpoint.tree.nodes import Names, Stored, map_stored
from parakit.checkpoint.tree.tagged_json import decode, encode
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES, dtype_name
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.chunks import Division
from parakit.planning.save_plan import plan_save
from parakit.tensors.compat.state import caches_plans
from parakit.tensors.groups import current_rank, current_world_size


class _Task(NamedTuple):
    """What the coordinator asks of one rank. `names` has the stored name for each of DCP's."""

    begun: folder.Begun
    rank: int
    slots: dict[int, list[Piece]]
    names: dict[str, str]


class _Report(NamedTuple):
    """What one rank has written: its files, its plain values as JSON, and the tensors inside those."""

    files: list[DataFile]
    values: dict[str, Any]
    inner: dict[str, TensorSpec]


class DCPWriter(dcp.StorageWriter):
    """Has stock `dcp.save` or `dcp.async_save` write a parakit checkpoint, with its checksums and its commit.

    The options are those of `pk.save`. A `checkpoint_id` takes the place of `path`.

    >>> import torch.distributed.checkpoint as dcp
    >>> _ = dcp.save({"weight": torch.ones(2), "step": 7}, storage_writer=pk.DCPWriter("ckpt"), no_dist=True)
    >>> pk.load("ckpt")
    {'weight': tensor([1., 1.]), 'step': 7}
    """

    def __init__(
        self, path: PathLike = "", *, overwrite: bool = False, fsync: bool = True, allow_pickle: bool = False
    ) -> None:
        self._path, self._overwrite, self._fsync, self._allow_pickle = path, overwrite, fsync, allow_pickle

    def reset(self, checkpoint_id: PathLike | None = None) -> None:  # type: ignore[override]
        """DCP calls this first, with its `checkpoint_id`."""
        self._path = checkpoint_id or self._path

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Refuses `use_collectives=False`."""
        if not kwargs.get("use_collectives", True):
            raise CheckpointError(
                "DCPWriter commits the files of all ranks at once, so it needs use_collectives=True."
            )

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        """Leaves a rank's plan as it is."""
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        """On the coordinator: makes the folder ready, and tells each rank what goes into its files."""
        names, specs = Names(), _specs_of(plans)
        self._stored = stored = {fqn: names.new(fqn) for fqn in specs}
        self._shares = plan_save({stored[fqn]: spec for fqn, spec in specs.items()})
        self._begun = folder.begin(storage_for(self._path), overwrite=self._overwrite, fsync=self._fsync)
        tasks = []
        for rank, plan in enumerate(plans):
            own = {item.index.fqn: stored[item.index.fqn] for item in plan.items if item.tensor_data}
            task = _Task(self._begun, rank, pieces_by_slot(self._shares, rank), own)
            tasks.append(dataclasses.replace(plan, storage_data=task))
        return tasks

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        """Writes this rank's files."""
        if caches_plans(planner):
            raise CheckpointError("Each save of DCPWriter needs a new plan. Pass enable_plan_caching=False.")
        begun, rank, slots, names = plan.storage_data
        tensors, values = {}, {}
        for item in plan.items:
            data: Any = planner.resolve_data(item)
            if item.tensor_data is None:
                # The planner has pickled this a moment ago, from the caller's own state.
                values[item.index.fqn] = torch.load(io.BytesIO(data.getvalue()), weights_only=False)
            elif isinstance(fault := examine(data), str) or (fault := "is on the meta device" * data.is_meta):
                raise CheckpointError(f"Cannot save {item.index.fqn!r}: it {fault}.")
            else:
                tensors[names[item.index.fqn], _box_of(item)] = data.detach()

        found = Capture(values, allow_pickle=self._allow_pickle, rank=rank, world_size=rank + 1)
        if found.own_trees:
            raise CheckpointError("DCP keeps one rank's copy of a value, so a PerRank needs pk.save.")
        inner, ties = {}, found.shared.specs.ties
        for name, tensor in found.shared.tensors.items():
            spec = inner[name] = TensorSpec(tensor.shape, tensor.dtype, _only_on(rank))
            tensors[name, Box.whole(spec.shape)] = tensor.detach()
            slots.setdefault(0, []).append(Piece(name, spec.dtype, Box.whole(spec.shape), spec.nbytes))
        tree = map_stored(lambda node: node.named(ties.get(node.name, node.name)), found.tree)

        contents = []
        for slot, pieces in slots.items():
            pieces.sort(key=lambda piece: -ITEMSIZES[piece.dtype])
            views = [tensors[piece.name, piece.box] for piece in pieces if piece.nbytes]
            contents.append(Content(rank, slot, pieces, tensor_stream(views)))
        storage, silent = storage_for(self._path), Progress("", 0, False)
        files = FileWriter(storage, begun.save_id, self._fsync, silent, begun.seeks_back).write(contents)
        report = _Report(files, {fqn: encode(node) for fqn, node in tree.items()}, inner)
        return _done([WriteResult(MetadataIndex(f"rank {rank}"), sum(file.size for file in files), report)])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """On the coordinator: commits, once every rank has written."""
        reports: list[_Report] = [result.storage_data for (result,) in results]
        specs, divisions = ModelSpecs(self._shares.tensors), dict(self._shares.divisions)
        leaves: dict[str, Any] = {fqn: Stored(name) for fqn, name in self._stored.items()}
        for report in reports:
            if clash := specs.keys() & report.inner.keys():
                raise CheckpointError(f"Two tensors have the dotted name {min(clash)!r}. Rename one.")
            specs.update(report.inner)
            divisions |= dict.fromkeys(report.inner, Division())
            leaves |= {fqn: decode(value) for fqn, value in report.values.items()}
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        tree = nest({fqn: leaves[fqn] for fqn in metadata.state_dict_metadata}, paths)
        files = [file for report in reports for file in report.files]
        manifest = Manifest(self._begun.save_id, len(reports), specs, divisions, files, tree)
        folder.commit(
            storage_for(self._path), self._begun, manifest, overwrite=self._overwrite, fsync=self._fsync
        )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:  # type: ignore[override]
        """Any path or fsspec URL will do."""
        return True


class DCPReader(dcp.StorageReader):
    """Has stock `dcp.load` read any checkpoint that parakit opens, with its checksums checked.

    A `checkpoint_id` takes the place of `path`. Nothing from the files is unpickled without `allow_pickle`.

    >>> import torch.distributed.checkpoint as dcp
    >>> pk.save("ckpt", {"weight": torch.ones(2), "step": 7})
    >>> state = {"weight": torch.zeros(2), "step": 0}
    >>> dcp.load(state, storage_reader=pk.DCPReader("ckpt"), no_dist=True)
    >>> state
    {'weight': tensor([1., 1.]), 'step': 7}
    """

    def __init__(self, path: PathLike | Checkpoint = "", *, allow_pickle: bool = False) -> None:
        self._path, self._allow_pickle = path, allow_pickle

    def reset(self, checkpoint_id: PathLike | None = None) -> None:  # type: ignore[override]
        """DCP calls this first, with its `checkpoint_id`."""
        self._path = checkpoint_id or self._path

    def read_metadata(self) -> dcp.Metadata:  # type: ignore[override]
        """Lists each tensor as one chunk, so that DCP asks for just the boxes that a rank holds."""
        self._checkpoint = open_backend(self._path)
        self._nodes, paths, entries = {}, {}, dict[str, Any]()
        for path, node in flatten(self._checkpoint.tree, ()):
            fqn = ".".join(map(str, path))
            self._nodes[fqn], paths[fqn], entries[fqn] = node, path, dcp.BytesStorageMetadata()
            if type(node) is Stored:
                spec = self._checkpoint.tensors[node.name]
                size, properties = torch.Size(spec.shape), TensorProperties(getattr(torch, spec.dtype))
                whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
                entries[fqn] = dcp.TensorStorageMetadata(properties, size, [whole])
        return dcp.Metadata(entries, planner_data=paths)

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """There is nothing to set up."""

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """Notes which save this rank has opened."""
        return dataclasses.replace(plan, storage_data=self._checkpoint.identity)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """On the coordinator: checks that all ranks have opened the same save."""
        if len({plan.storage_data for plan in plans}) > 1:
            raise CheckpointError(
                "The ranks opened different checkpoints. Give every rank the same path, or load again if "
                "another job has just replaced it."
            )
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        """Reads all that this rank needs in one batch."""
        checkpoint = self._checkpoint
        requests = Requests(
            checkpoint,
            cast=False,
            allow_pickle=self._allow_pickle,
            rank=current_rank(),
            world_size=current_world_size(),
        )
        values, tensors, targets = [], [], []
        for item in plan.items:
            node = self._nodes[item.storage_index.fqn]
            if item.type == LoadItemType.BYTE_IO:
                values.append((item, requests.build(node, None, item.storage_index.fqn)))
            else:
                tensors.append((item, planner.resolve_tensor(item).detach()))
                targets.append((node.name, Box(item.storage_offsets, item.lengths), tensors[-1][1]))
        if requests.problems:
            raise CheckpointError(f"Cannot load {checkpoint.path}: {requests.problems[0]}.")
        targets += [(name, Box.whole(r.spec.shape), r.tensor) for name, r in requests.by_name.items()]
        with Sinks() as sinks:
            checkpoint.read_into(
                (name, box, sinks.into(tensor, checkpoint.tensors[name].dtype))
                for name, box, tensor in targets
                if box.numel
            )
        torch.autograd.graph.increment_version([tensor for _, tensor in tensors])
        for item, tensor in tensors:
            planner.commit_tensor(item, tensor)
        for item, value in values:
            torch.save(value.value if isinstance(value, PerRank) else value, buffer := io.BytesIO())
            planner.load_bytes(item, io.BytesIO(buffer.getvalue()))
        return _done(None)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:  # type: ignore[override]
        """Any path or fsspec URL will do."""
        return True


def _specs_of(plans: list[dcp.SavePlan]) -> dict[str, TensorSpec]:
    """Each tensor in the layout in which DCP has dealt out its boxes: one writer each."""
    kinds: dict[str, tuple[tuple[int, ...], str]] = {}
    writers: dict[str, dict[Box, int]] = defaultdict(dict)
    for rank, plan in enumerate(plans):
        for item in plan.items:
            if (data := item.tensor_data) is not None:
                kind = tuple(data.size), dtype_name(data.properties.dtype)
                if kinds.setdefault(item.index.fqn, kind) != kind:
                    raise CheckpointError(f"The ranks have {item.index.fqn!r} in different shapes or dtypes.")
                if (box := _box_of(item)).numel:
                    writers[item.index.fqn].setdefault(box, rank)
    specs, known = {}, dict[Any, Layout]()
    for fqn, (shape, dtype) in kinds.items():
        placed = tuple(sorted((box.offsets, box.sizes, rank) for box, rank in writers[fqn].items()))
        if (shape, placed) not in known:
            try:
                layout = arrange(shape, placed, len(plans))[1]
            except ValueError as error:
                raise CheckpointError(f"Cannot save {fqn!r}: {error}.") from None
            known[shape, placed] = layout if len(placed) > 1 else _only_on(placed[0][2] if placed else 0)
        specs[fqn] = TensorSpec(shape, dtype, known[shape, placed])
    return specs


def _box_of(item: WriteItem) -> Box:
    assert item.tensor_data is not None
    return Box(item.tensor_data.chunk.offsets, item.tensor_data.chunk.sizes)


def _only_on(rank: int) -> Layout:
    return Layout(Mesh(rank=1).with_ranks([rank]))


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
