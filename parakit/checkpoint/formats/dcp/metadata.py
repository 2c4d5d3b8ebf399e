"""Understands the `.metadata` pickle of torch's distributed checkpoints, from torch 2.1 on."""

from __future__ import annotations

from typing import Any, NamedTuple

from parakit.checkpoint.formats.torch_save.unpickling import Inert, origin_of, unpickle
from parakit.checkpoint.stores.storage import UnsupportedError
from parakit.checkpoint.tree.limits import MAX_DIMS, MAX_NESTING
from parakit.checkpoint.tree.nodes import TextKeyed

Sizes = tuple[int, ...]
Path = tuple[str | int, ...]


class Extent(NamedTuple):
    """Where one chunk or plain value was written."""

    file: str
    start: int
    length: int


class TensorEntry(NamedTuple):
    dtype: str
    shape: Sizes
    chunks: dict[tuple[Sizes, Sizes], Extent]
    """By offsets and sizes."""


class Metadata(NamedTuple):
    entries: dict[str, TensorEntry | Extent]
    paths: dict[str, Path]
    """Where in the nested state each name was, as far as the writer recorded it."""


def parse_metadata(data: bytes) -> Metadata:
    """Goes by field names, not classes, which differ between versions and in Megatron-LM."""
    root = unpickle(data)[0]
    fields = root.state if isinstance(root, Inert) and isinstance(root.state, dict) else {}
    if "state_dict_metadata" not in fields or fields.get("storage_data") is None:
        raise ValueError(f"it holds a {origin_of(root) or type(root).__name__}, not the Metadata of DCP")
    extents = {}
    for index, info in _pairs(fields["storage_data"]):
        offset, place = index.state.get("offset"), info.state
        if place.get("transform_descriptors"):
            raise UnsupportedError(
                f"its data went through {list(place['transform_descriptors'])}, so no part can be read "
                "alone. Load it with torch, and save it without that extension"
            )
        extent = Extent(place["relative_path"], place["offset"], place["length"])
        if tuple(map(type, extent)) != (str, int, int) or not 0 <= min(extent[1:]) <= max(extent[1:]) < 2**62:
            raise ValueError(f"it gives an impossible place for {index.state['fqn']!r}")
        extents[index.state["fqn"], offset] = extent

    def extent_of(name: str, offsets: Sizes | None) -> Extent:
        if (name, offsets) not in extents:
            raise ValueError(
                f"it lists {name!r}, but no file for {'it' if offsets is None else f'its chunk at {offsets}'}"
            )
        return extents[name, offsets]

    entries: dict[str, TensorEntry | Extent] = {}
    for name, entry in _pairs(fields["state_dict_metadata"]):
        if not isinstance(name, str):
            raise ValueError("it has a name that is not text")
        if "chunks" not in (entry.state or {}):
            entries[name] = extent_of(name, None)
            continue
        properties, shape = entry.state["properties"].state, _sizes(entry.state["size"])
        dtype = origin_of(properties["dtype"] if isinstance(properties, dict) else properties[0]) or "?"
        boxes = [
            (_sizes(chunk.state["offsets"]), _sizes(chunk.state["sizes"])) for chunk in entry.state["chunks"]
        ]
        chunks = {box: extent_of(name, box[0]) for box in boxes if 0 not in box[1]}
        entries[name] = TensorEntry(dtype.removeprefix("torch."), shape, chunks)
    recorded = fields.get("planner_data")
    paths = {
        name: path
        for name, path in (recorded.items() if isinstance(recorded, dict) else ())
        if _is_path(name, path)
    }
    return Metadata(entries, paths)


def _pairs(mapping: Any) -> Any:
    return mapping.entries if isinstance(mapping, Inert) else mapping.items()


def _sizes(value: Any) -> Sizes:
    sizes = tuple(value)
    if len(sizes) > MAX_DIMS or not all(type(size) is int for size in sizes):
        raise ValueError("it has an impossible shape")
    return sizes


def _is_path(name: Any, path: Any) -> bool:
    fits = isinstance(path, tuple) and 0 < len(path) <= MAX_NESTING and type(path[0]) is str
    return fits and all(type(key) in (str, int) for key in path) and ".".join(map(str, path)) == name


def nest(leaves: dict[str, Any], paths: dict[str, Path]) -> dict[Any, Any]:
    """The state as it was before DCP flattened it. A step of a path is a key, or an index into a list."""
    root = TextKeyed()
    for name, leaf in leaves.items():
        *steps, last = paths.get(name, (name,))
        node: Any = root
        for step in steps:
            node = dict.setdefault(node, step, TextKeyed())
            if not isinstance(node, TextKeyed):
                break
        if not isinstance(node, TextKeyed) or last in node:
            raise ValueError(f"it has {name!r} both as a value and as a container")
        node[last] = leaf  # type: ignore[index]  # an index, until its dict becomes a list
    return dict(_with_lists(root, len(leaves) + 1000))


def _with_lists(node: Any, longest: int) -> Any:
    if not isinstance(node, TextKeyed):
        return node
    children: dict[Any, Any] = {key: _with_lists(child, longest) for key, child in node.items()}
    if children and all(type(key) is int and 0 <= key < longest for key in children):
        # Flattening leaves no trace of an empty dict.
        return [children.get(index, {}) for index in range(max(children) + 1)]
    return TextKeyed(children)
