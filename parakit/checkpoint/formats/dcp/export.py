"""Writes a DCP folder that stock torch loads. Tensors are streamed."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import Any

from parakit.checkpoint.formats.dcp.reader import METADATA, SUFFIX
from parakit.checkpoint.formats.destination import Destination
from parakit.checkpoint.formats.export import Export
from parakit.checkpoint.formats.torch_save.export import write_archive
from parakit.checkpoint.formats.torch_save.pickling import Call, Global, Instance, dumps, size
from parakit.checkpoint.stores.storage import Writer
from parakit.checkpoint.tree.nodes import Stored, children
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.planning.save_plan import plan_save

_DCP = "torch.distributed.checkpoint"
_Path = tuple[str | int, ...]


def write_dcp(export: Export, destination: Destination) -> None:
    """One file for each rank of the layouts. The names are new, so `.metadata` alone commits them."""
    leaves: dict[str, tuple[_Path, Any]] = {}
    for path, leaf in flatten(export.tree, ()):
        if leaves.setdefault(name := ".".join(map(str, path)), (path, leaf))[1] is not leaf:
            raise CheckpointError(f"DCP cannot hold two entries with the dotted name {name!r}. Exclude one.")
    ties = export.specs.ties
    tensors = {
        name: ties.get(leaf.name, leaf.name) for name, (_, leaf) in leaves.items() if type(leaf) is Stored
    }
    specs = {stored: export.specs[stored] for stored in tensors.values()}
    plan = plan_save(specs, whole=specs)
    token = secrets.randbelow(10**12)
    places: dict[str, dict[Box, Instance]] = {stored: {} for stored in specs}
    value_places: dict[str, Instance] = {}
    with destination.undone_on_failure():
        for rank in range(max(plan.world_size, 1)):
            # DCP wants a chunk even of a tensor without elements.
            boxes = [(name, Box.whole(spec.shape)) for name, spec in specs.items() if rank == spec.numel == 0]
            boxes += [(write.name, write.box) for write in plan.writes(rank)]
            values = {name: leaf for name, (_, leaf) in leaves.items() if rank == 0 and name not in tensors}
            if boxes or values:
                file = _DataFile(f"__{rank}_{token}{SUFFIX}", export)
                least = sum(box.numel * specs[name].itemsize for name, box in boxes)
                with destination.file(file.name, least) as writer:
                    value_places |= {name: file.add(writer, value) for name, value in values.items()}
                    for name, box in boxes:
                        places[name][box] = file.add(writer, Stored(name), box)
        export.finish_reading()

    entries, storage = {}, {}
    for name in leaves:
        if name in tensors:
            spec, boxes_at = specs[tensors[name]], places[tensors[name]]
            entries[name] = _tensor_entry(spec.dtype, spec.shape, list(boxes_at))
            for index, (box, place) in enumerate(boxes_at.items()):
                storage[_metadata("MetadataIndex", fqn=name, index=index, offset=size(box.offsets))] = place
        else:
            entries[name] = _metadata("BytesStorageMetadata")
            storage[_metadata("MetadataIndex", fqn=name, index=None)] = value_places[name]
    paths = {name: path for name, (path, _) in leaves.items()}
    root = _metadata("Metadata", state_dict_metadata=entries, planner_data=paths, storage_data=storage)
    destination.put(METADATA, dumps(root))
    destination.remove_old()


class _DataFile:
    def __init__(self, name: str, export: Export) -> None:
        self.name, self._export, self._end = name, export, 0

    def add(self, writer: Writer, value: Any, box: Box | None = None) -> Instance:
        start, length = self._end, write_archive(writer, self._export, value, box)
        self._end += length
        return Instance(
            f"{_DCP}.filesystem._StorageInfo", {"relative_path": self.name, "offset": start, "length": length}
        )


def flatten(node: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """The entries that `dcp.load` looks for when it is given a state of this form."""
    if isinstance(node, dict) or _is_opened_list(node):
        for key, child in children(node):
            yield from flatten(child, (*path, str(key) if isinstance(node, dict) else key))
    else:
        yield path, node


def _is_opened_list(node: Any) -> bool:
    return isinstance(node, list) and any(
        type(x) is Stored or isinstance(x, dict) or _is_opened_list(x) for x in node
    )


def _metadata(kind: str, /, **state: Any) -> Instance:
    return Instance(f"{_DCP}.metadata.{kind}", state)


def _tensor_entry(dtype: str, shape: tuple[int, ...], boxes: list[Box]) -> Instance:
    strided = Call("torch.serialization._get_layout", ("torch.strided",))
    contiguous = Call(f"{_DCP}.metadata._MEM_FORMAT_ENCODING", (0,))
    properties = Instance(
        f"{_DCP}.metadata.TensorProperties", (Global(f"torch.{dtype}"), strided, False, contiguous, False)
    )
    chunks = [
        _metadata("ChunkStorageMetadata", offsets=size(box.offsets), sizes=size(box.sizes)) for box in boxes
    ]
    return _metadata("TensorStorageMetadata", properties=properties, size=size(shape), chunks=chunks)
