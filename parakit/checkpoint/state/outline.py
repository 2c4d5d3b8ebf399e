"""Merges what the ranks hold into one state, when they do not all hold the same keys and layouts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from parakit.checkpoint.formats.native.manifest import TensorTable, read_table, tabulate
from parakit.checkpoint.tree import tagged_json as values
from parakit.checkpoint.tree.nodes import (
    SEQUENCES,
    Names,
    SavedOptimizer,
    SavedPerRank,
    Stored,
    StoredArray,
    join,
    rebuild,
    stored_in,
)
from parakit.errors import CheckpointError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.geometry.text import format_ranks

PER_RANK_HINT = "If each rank has its own, wrap it in pk.PerRank(...)."


class _Message(msgspec.Struct):
    table: TensorTable
    buffers: list[str]
    open_paths: list[str]
    tree: Any


@dataclass
class Outline:
    """A state without its tensors' values."""

    tree: dict[Any, Any]
    specs: ModelSpecs
    open_paths: set[str]

    def encode(self) -> bytes:
        table, tree = tabulate(self.specs, {}), values.encode(self.tree)
        return msgspec.json.encode(_Message(table, sorted(self.specs.buffers), sorted(self.open_paths), tree))

    @classmethod
    def decode(cls, data: bytes, world_size: int) -> Outline:
        message = msgspec.json.decode(data, type=_Message)
        specs, _ = read_table(message.table, world_size)
        specs.buffers = frozenset(message.buffers)
        return cls(values.decode(message.tree), specs, set(message.open_paths))


class Merger:
    """Makes `tree` and `specs` from the distinct outlines and the ranks of each.

    `local_names[i]` maps each stored name to the name that outline i has for that tensor.
    """

    def __init__(self, outlines: list[Outline], ranks: list[list[int]], *, compare: bool) -> None:
        self._outlines, self._ranks, self._compare = outlines, ranks, compare
        self._open_paths = set().union(*(outline.open_paths for outline in outlines))
        self._names, self._buffers = Names(), set[str]()
        self._first_names: dict[tuple[tuple[int, str], ...], str] = {}
        self._combined: dict[tuple[tuple[int, TensorSpec], ...], TensorSpec] = {}
        self.specs = ModelSpecs()
        self.local_names: list[dict[str, str]] = [{} for _ in outlines]
        self.tree = self._merge({index: outline.tree for index, outline in enumerate(outlines)}, "")
        self.specs.buffers = frozenset(self._buffers)

    def _merge(self, nodes: dict[int, Any], path: str) -> Any:
        first = next(iter(nodes.values()))
        alike = all(type(node) is type(first) for node in nodes.values())
        if alike and isinstance(first, Stored):
            return self._tensor(nodes, path)
        if alike and isinstance(first, SavedOptimizer):
            return self._optimizer(nodes, path)
        is_open = path in self._open_paths or any(any(stored_in(node)) for node in nodes.values())
        mappings = all(isinstance(n, dict) and not isinstance(n, SavedPerRank) for n in nodes.values())
        if mappings and (is_open or (alike and all(node.keys() == first.keys() for node in nodes.values()))):
            return rebuild(first, self._union(nodes, path).items())
        if alike and isinstance(first, SEQUENCES) and is_open and len(set(map(len, nodes.values()))) == 1:
            columns = enumerate(zip(*nodes.values(), strict=True))
            merged = (
                self._merge(dict(zip(nodes, column, strict=True)), join(path, at)) for at, column in columns
            )
            return rebuild(first, merged)
        if self._compare or is_open or any(isinstance(node, SavedPerRank) for node in nodes.values()):
            self._require_equal(
                {index: values.fingerprint(node) for index, node in nodes.items()}, nodes, path
            )
        return first

    def _union(self, nodes: dict[int, dict[Any, Any]], path: str) -> dict[Any, Any]:
        by_key: dict[Any, dict[int, Any]] = defaultdict(dict)
        for index, node in nodes.items():
            for key, child in node.items():
                by_key[key][index] = child
        return {key: self._merge(children, join(path, key)) for key, children in by_key.items()}

    def _tensor(self, nodes: dict[int, Stored], path: str) -> Stored:
        specs = {index: self._outlines[index].specs[node.name] for index, node in nodes.items()}
        kinds = {
            index: (node.dtype, node.shape) if isinstance(node, StoredArray) else (spec.dtype, spec.shape)
            for (index, node), spec in zip(nodes.items(), specs.values(), strict=True)
        }
        self._require_equal(kinds, nodes, path)
        key = tuple(specs.items())
        if key not in self._combined:
            self._combined[key] = _combine([(spec, self._ranks[index]) for index, spec in specs.items()])
        name = self._names.new(path)
        self.specs[name] = self._combined[key]
        # Names are tied only if they are on every rank that has either.
        sources = tuple((i, self._outlines[i].specs.ties.get(n.name, n.name)) for i, n in nodes.items())
        first = self._first_names.setdefault(sources, name)
        if first != name:
            self.specs.ties[name] = first
        for index, local_name in sources:
            self.local_names[index][first] = local_name
            if local_name in self._outlines[index].specs.buffers:
                self._buffers.add(first)
        return next(iter(nodes.values())).named(name)

    def _optimizer(self, nodes: dict[int, SavedOptimizer], path: str) -> SavedOptimizer:
        merged = SavedOptimizer()
        prefixes = {n.prefix for n in nodes.values() if any(isinstance(key, str) for key in n.parameters)}
        merged.prefix, merged.parameters = prefixes.pop() if len(prefixes) == 1 else "", {}
        rest: dict[int, dict[str, Any]] = {}
        settings: dict[tuple[int, bytes], dict[int, Any]] = defaultdict(dict)
        members: dict[Any, tuple[tuple[int, bytes], int]] = {}
        for index, node in nodes.items():
            keys = {
                key: (node.prefix + key).removeprefix(merged.prefix) if isinstance(key, str) else key
                for key in node.parameters
            }
            merged.parameters |= {keys[key]: kind for key, kind in node.parameters.items()}
            rest[index] = {key: value for key, value in node.items() if key != "param_groups"}
            rest[index]["state"] = {keys.get(key, key): entry for key, entry in node["state"].items()}
            for position, group in enumerate(node["param_groups"]):
                options = {key: value for key, value in group.items() if key != "params"}
                kind = (position, values.fingerprint(options))
                settings[kind][index] = options
                for key in group["params"]:
                    other_kind, other = members.setdefault(keys[key], (kind, index))
                    if other_kind != kind:
                        options_of = {other: settings[other_kind][other], index: options}
                        self._union(options_of, f"{path}.param_groups.{position}")
                        raise CheckpointError(
                            f"Cannot save {path!r}: the ranks have {keys[key]!r} in different param groups."
                        )
        self._open_paths.add(join(path, "state"))
        merged.update(self._union(rest, path))
        merged["param_groups"] = [
            self._union(settings[kind], f"{path}.param_groups.{position}")
            | {"params": [key for key, (held_in, _) in members.items() if held_in == kind]}
            for position, kind in enumerate(sorted(settings, key=lambda kind: kind[0]))
        ]
        return merged

    def _require_equal(self, marks: dict[int, Any], nodes: dict[int, Any], path: str) -> None:
        first = next(iter(marks))
        for index, mark in marks.items():
            if mark != marks[first]:
                one, other = (self._describe(at, nodes[at]) for at in (first, index))
                raise CheckpointError(f"Cannot save {path!r}: it is {one}, but {other}. {PER_RANK_HINT}")

    def _describe(self, index: int, node: Any) -> str:
        if isinstance(node, Stored):
            spec = self._outlines[index].specs[node.name]
            kind = "array" if isinstance(node, StoredArray) else "tensor"
            text = f"a {spec.dtype} {kind} of shape {spec.shape}"
        elif isinstance(node, SavedPerRank | SavedOptimizer):
            text = "a PerRank" if isinstance(node, SavedPerRank) else "an optimizer"
        else:
            text = repr(node) if len(repr(node)) <= 80 else f"{node!r:.77}..."
        return f"{text} on {format_ranks(self._ranks[index])}"


def _combine(views: list[tuple[TensorSpec, list[int]]]) -> TensorSpec:
    """One spec from those that ranks have for a name. A rank without that name holds nothing of it."""
    spec = views[0][0]
    if all(other == spec for other, _ in views):
        layout = _restricted(spec.layout, [rank for _, ranks in views for rank in ranks])
        if layout is not None:
            return TensorSpec(spec.shape, spec.dtype, layout)
    boxes = {rank: other.boxes(rank) for other, ranks in views for rank in ranks}
    return TensorSpec(spec.shape, spec.dtype, Layout.from_boxes(boxes))


def _restricted(layout: Layout, ranks: list[int]) -> Layout | None:
    """The layout on a smaller mesh, if these ranks leave out only whole replicas."""
    grid = layout.mesh.grid
    present = np.isin(grid, ranks)
    if present.all():
        return layout
    kept = [np.unique(places) for places in np.nonzero(present)]
    axes = dict(zip(layout.mesh.axis_names, map(len, kept), strict=True))
    shrunk = {axis for axis, size in layout.mesh.axes.items() if axes[axis] != size}
    if not (present.any() and shrunk <= set(layout.replicated_axes) and present[np.ix_(*kept)].all()):
        return None
    return Layout(Mesh(axes).with_ranks(grid[np.ix_(*kept)].ravel().tolist()), *layout.dims)
