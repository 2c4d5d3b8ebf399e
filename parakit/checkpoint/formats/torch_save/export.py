"""Writes what `torch.save` would. Tensors are streamed."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Any

import numpy as np

from parakit.checkpoint.formats.destination import Destination
from parakit.checkpoint.formats.export import Export
from parakit.checkpoint.formats.torch_save.archive import STORAGE_CLASSES
from parakit.checkpoint.formats.torch_save.pickling import Call, Global, Reference, dumps
from parakit.checkpoint.formats.torch_save.zips import ZipWriter
from parakit.checkpoint.stores.storage import Writer
from parakit.checkpoint.tree.nodes import Stored, StoredArray
from parakit.checkpoint.tree.tagged_json import numpy_dtype
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES


def write_torch_file(export: Export, destination: Destination, name: str) -> None:
    with destination.file(name, export.nbytes) as writer:
        write_archive(writer, export, export.tree)
        export.finish_reading()
    destination.remove_old()


def write_archive(writer: Writer, export: Export, value: Any, box: Box | None = None) -> int:
    """Writes what `torch.save` would for a value, with only `box` of its tensors. Returns the length."""
    keys: dict[str, str] = {}

    def box_of(name: str) -> Box:
        return box or Box.whole(export.specs[name].shape)

    def reference(node: Stored) -> Any:
        name = export.specs.ties.get(node.name, node.name)
        if isinstance(node, StoredArray):
            content = bytearray().join(export.blocks(name, box_of(name)))
            return np.ndarray(node.shape, numpy_dtype(node.dtype), content)
        return _tensor(keys.setdefault(name, str(len(keys))), export.specs[name].dtype, box_of(name).sizes)

    archive = ZipWriter(lambda block: writer.write([block]))
    archive.add("data.pkl", [dumps(value, reference)])
    archive.add("byteorder", [b"little"])
    for name, key in keys.items():
        archive.add(f"data/{key}", export.blocks(name, box_of(name)))
    archive.add("version", [b"3\n"])
    archive.finish()
    return archive.size


def _tensor(key: str, dtype: str, shape: tuple[int, ...]) -> Call:
    strides = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
    view, count = (0, shape, strides, False, OrderedDict[str, Any]()), math.prod(shape)
    if dtype in STORAGE_CLASSES:
        storage = Reference(("storage", Global(f"torch.{STORAGE_CLASSES[dtype]}"), key, "cpu", count))
        return Call("torch._utils._rebuild_tensor_v2", (storage, *view))
    storage = Reference(
        ("storage", Global("torch.storage.UntypedStorage"), key, "cpu", count * ITEMSIZES[dtype])
    )
    return Call("torch._utils._rebuild_tensor_v3", (storage, *view, Global(f"torch.{dtype}")))
