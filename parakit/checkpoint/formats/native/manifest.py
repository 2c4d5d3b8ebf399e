"""The manifest: the one file that says what a checkpoint holds. docs/format.md describes it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from xxhash import xxh3_64_hexdigest

from parakit.checkpoint.stores.storage import DamageError
from parakit.checkpoint.tree import limits
from parakit.checkpoint.tree import tagged_json as values
from parakit.checkpoint.tree.nodes import Stored, stored_in
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.box_array import tiling_fault
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec, shards_of
from parakit.planning.chunks import Division

FORMAT = "parakit"
VERSION = 1

_FILE_NAME = re.compile(r"\w[\w.-]{0,200}\.safetensors", re.ASCII)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Sizes = Annotated[tuple[Count, ...], msgspec.Meta(max_length=limits.MAX_DIMS)]


class DataFile(msgspec.Struct, frozen=True):
    """File number `slot` of the rank that wrote it. `xxh3` covers its header, whose sums cover its data."""

    name: str
    rank: Count
    slot: Count
    size: Count
    xxh3: str


class _Mesh(msgspec.Struct, omit_defaults=True):
    axes: Annotated[list[tuple[str, Count]], msgspec.Meta(max_length=limits.MAX_DIMS)]
    ranks: list[Count] | None = None


class _Layout(msgspec.Struct, omit_defaults=True):
    mesh: Count
    dims: list[list[str]] = []
    boxes: list[list[tuple[Sizes, Sizes]]] | None = None


class _Tensor(msgspec.Struct, frozen=True, array_like=True, gc=False):
    dtype: str
    shape: Sizes
    layout: Count
    replicas: tuple[Count, ...]
    cuts: tuple[Count, ...]


class TensorTable(msgspec.Struct):
    """Specs and divisions by name, with each mesh and layout once. A tied name refers to its first."""

    meshes: list[_Mesh]
    layouts: list[_Layout]
    tensors: dict[str, _Tensor | str]


class _Content(TensorTable):
    save_id: str
    world_size: Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_RANKS)]
    files: list[DataFile]
    state: Any


class _Heading(msgspec.Struct):
    format: str
    version: Count


class _Envelope(_Heading):
    xxh3: str
    content: msgspec.Raw


@dataclass(frozen=True)
class Manifest:
    save_id: str
    world_size: int
    specs: ModelSpecs
    divisions: Mapping[str, Division]
    files: list[DataFile]
    tree: dict[Any, Any]


def tabulate(specs: ModelSpecs, divisions: Mapping[str, Division]) -> TensorTable:
    """A tensor that `divisions` leaves out comes from its lowest ranks."""
    meshes: dict[Mesh, int] = {}
    layouts: dict[Layout, int] = {}
    table, undivided = TensorTable([], [], {}), Division()
    for name, spec in specs.items():
        if name in specs.ties:
            table.tensors[name] = specs.ties[name]
            continue
        layout, division = spec.layout, divisions.get(name, undivided)
        index = layouts.get(layout)
        if index is None:
            index = layouts[layout] = len(layouts)
            entry = _Layout(meshes.setdefault(layout.mesh, len(meshes)), [list(axes) for axes in layout.dims])
            if not layout.is_regular:
                entry.boxes = [[(b.offsets, b.sizes) for b in spec.boxes(rank)] for rank in layout.mesh.ranks]
            table.layouts.append(entry)
        table.tensors[name] = _Tensor(spec.dtype, spec.shape, index, division.replicas, division.cuts)
    table.meshes += [
        _Mesh(list(m.axes.items()), None if m.in_default_order else list(m.ranks)) for m in meshes
    ]
    return table


def read_table(table: TensorTable, world_size: int) -> tuple[ModelSpecs, dict[str, Division]]:
    """The inverse of `tabulate`. Equal entries, and no others, share one spec."""
    meshes = [_read_mesh(entry, world_size) for entry in table.meshes]
    layouts = [_read_layout(entry, meshes[entry.mesh]) for entry in table.layouts]
    known: dict[_Tensor, tuple[TensorSpec, Division]] = {}
    specs, divisions = ModelSpecs(), {}
    for name, entry in table.tensors.items():
        stored = table.tensors.get(entry) if isinstance(entry, str) else entry
        if not isinstance(stored, _Tensor):
            raise ValueError(f"{name!r} is tied to {entry!r}, which is not stored")
        found = known.get(stored)
        if found is None:
            spec = TensorSpec(stored.shape, stored.dtype, layouts[stored.layout])
            found = known[stored] = spec, Division(stored.replicas, stored.cuts)
        specs[name] = found[0]
        if isinstance(entry, str):
            specs.ties[name] = entry
        else:
            divisions[name] = found[1]
    return specs, divisions


def _read_mesh(entry: _Mesh, world_size: int) -> Mesh:
    mesh = Mesh(dict(entry.axes))
    if len(mesh.axes) != len(entry.axes) or mesh.size > world_size or max(entry.ranks or [0]) >= world_size:
        raise ValueError(f"{mesh} does not fit a world of {world_size}")
    return mesh if entry.ranks is None else mesh.with_ranks(entry.ranks)


def _read_layout(entry: _Layout, mesh: Mesh) -> Layout:
    if entry.boxes is None:
        return Layout(mesh, *map(tuple, entry.dims))
    held = zip(mesh.ranks, entry.boxes, strict=True)
    return Layout.from_boxes({rank: [Box(*box) for box in boxes] for rank, boxes in held})


def encode_manifest(manifest: Manifest) -> bytes:
    table = tabulate(manifest.specs, manifest.divisions)
    state = values.encode(manifest.tree)
    content = msgspec.json.encode(
        _Content(
            table.meshes,
            table.layouts,
            table.tensors,
            manifest.save_id,
            manifest.world_size,
            manifest.files,
            state,
        )
    )
    data = msgspec.json.encode(_Envelope(FORMAT, VERSION, _digest(content), msgspec.Raw(content)))
    if len(data) > limits.MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"The manifest would take {len(data):,} bytes, and the limit is {limits.MAX_MANIFEST_BYTES:,}. "
            "Keep long lists and bytes as tensors or numpy arrays, which go into the data files."
        )
    return data


def decode_manifest(data: bytes, path: str) -> Manifest:
    """The checked manifest in `data`. `path` names it in errors."""
    try:
        if limits.is_too_deep(data):
            raise ValueError(f"it is nested beyond the limit of {limits.MAX_JSON_DEPTH} levels")
        heading = msgspec.json.decode(data, type=_Heading)
        if heading.format != FORMAT:
            raise ValueError(f"its format is {heading.format!r:.40}, not {FORMAT!r}")
        if heading.version != VERSION:
            raise _version_error(data, heading.version, path)
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.xxh3 != _digest(envelope.content):
            raise ValueError("it fails its checksum")
        content = msgspec.json.decode(envelope.content, type=_Content)
        specs, divisions = read_table(content, content.world_size)
        tree = values.decode(content.state)
        manifest = Manifest(content.save_id, content.world_size, specs, divisions, content.files, tree)
        _check(manifest)
    except (msgspec.MsgspecError, *values.DECODING_ERRORS) as error:
        raise DamageError(f"{path} is damaged: {str(error).rstrip('.')}.") from None
    return manifest


def _digest(content: Any) -> str:
    return xxh3_64_hexdigest(content, seed=VERSION)


def _version_error(data: bytes, version: int, path: str) -> CheckpointError:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        is_relabelled = envelope.xxh3 == _digest(envelope.content)
    except msgspec.MsgspecError:
        is_relabelled = False
    claim = f"{path} has format version {version}, and this parakit reads version {VERSION}."
    if is_relabelled:
        return DamageError(f"{claim} No newer parakit wrote it, by its checksum: the number is damaged.")
    return CheckpointError(f"{claim} Upgrade parakit to read newer checkpoints.")


def _check(manifest: Manifest) -> None:
    specs, files = manifest.specs, manifest.files
    for file in files:
        if not _FILE_NAME.fullmatch(file.name):
            raise ValueError(f"{file.name!r:.80} is not the name of a data file inside its folder")
    if len({file.name for file in files}) != len(files) or len({(f.rank, f.slot) for f in files}) != len(
        files
    ):
        raise ValueError("it lists a file twice")
    for spec, name in _distinct(specs, manifest.divisions).items():
        fault = None if spec.layout.is_regular else tiling_fault(shards_of(spec).boxes, spec.shape)
        if fault:
            raise ValueError(f"in {name!r}, {fault}")
    if sum(specs[name].nbytes for name in manifest.divisions) > sum(file.size for file in files):
        raise ValueError("its tensors are larger than its files")
    if not isinstance(manifest.tree, dict):
        raise ValueError("its state is not a mapping")
    _check_references(stored_in(manifest.tree), specs)


def _distinct(specs: ModelSpecs, names: Iterable[str]) -> dict[TensorSpec, str]:
    return {specs[name]: name for name in {id(specs[name]): name for name in names}.values()}


def _check_references(nodes: Iterable[Stored], specs: ModelSpecs) -> None:
    for node in nodes:
        if node.name not in specs:
            raise ValueError(f"its state refers to {node.name!r}, which is not among its tensors")
        if type(node) is not Stored and values.array_bytes(node) != specs[node.name].nbytes:
            raise ValueError(f"the array {node.name!r} does not have the size of its tensor")
