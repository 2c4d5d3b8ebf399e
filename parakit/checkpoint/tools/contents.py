"""The part of a checkpoint that a conversion or a comparison is about, under the names that it wants."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from parakit.checkpoint.formats.foreign_checkpoint import ForeignCheckpoint
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.io.fetching import raw_dtype
from parakit.checkpoint.tools.optimizers import rename_parameters
from parakit.checkpoint.tree.nodes import (
    SEQUENCES,
    Names,
    SavedPerRank,
    Stored,
    StoredArray,
    children,
    join,
    leaves,
    rebuild,
    stored_in,
)
from parakit.checkpoint.tree.renaming import Rename, rename_tree, renamer
from parakit.checkpoint.tree.tagged_json import describe_dtype
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES, dtype_name
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.matching import similar_name

Patterns = str | Sequence[str] | None

_DROPPED = object()


class Contents:
    """A tree and the tensors that it refers to. Narrowing and renaming change it in place."""

    def __init__(self, checkpoint: Backend) -> None:
        self.checkpoint = checkpoint
        self._held: dict[str, tuple[np.ndarray, TensorSpec]] = {}
        self._origins: dict[str, str] = {}
        self._names = Names()
        for name in checkpoint.tensors:
            self._names.keep(name)
        self.tree: dict[Any, Any] = self._lift(checkpoint.tree, "")

    def specs(self) -> ModelSpecs:
        """Of the tensors that are left in the tree."""
        specs = ModelSpecs()
        first_names: dict[str, str] = {}
        for node in stored_in(self.tree):
            origin = self._origins.get(node.name, node.name)
            specs[node.name] = (
                self._held[origin][1] if origin in self._held else self.checkpoint.tensors[origin]
            )
            first = first_names.setdefault(self.checkpoint.ties.get(origin, origin), node.name)
            if first != node.name:
                specs.ties[node.name] = first
        return specs

    def read(self, name: str, box: Box) -> np.ndarray:
        """The raw elements of a box, in one piece."""
        origin = self._origins.get(name, name)
        if origin in self._held:
            return np.array(self._held[origin][0][box.slices], order="C")
        return self.checkpoint.read_raw(origin, box=box)

    def expect(self, boxes: Iterable[tuple[str, Box]]) -> None:
        """A hint that these are read next, which saves round trips to a distant store."""
        origins = ((self._origins.get(name, name), box) for name, box in boxes)
        self.checkpoint.expect((origin, box) for origin, box in origins if origin not in self._held)

    def check_what_was_read(self) -> None:
        """Finishes the checks that reading out of order has left open."""
        self.checkpoint.expect(())
        if isinstance(self.checkpoint, ForeignCheckpoint):
            self.checkpoint.check_partly_read()

    def narrow(self, only: Patterns, exclude: Patterns) -> set[str]:
        """Keeps what `only` matches and `exclude` does not. Returns the patterns that matched."""
        wanted, unwanted, used = as_patterns(only), as_patterns(exclude), set()

        def hits(path: str, patterns: Sequence[str]) -> bool:
            found = [p for p in patterns if matches(path, p)]
            used.update(found)
            return bool(found)

        def keep(path: str) -> bool:
            return (hits(path, wanted) or only is None) & (not hits(path, unwanted))

        if only is not None or unwanted:
            kept = _pruned(self.tree, "", keep)
            self.tree = {} if kept is _DROPPED else kept
        return used

    def rename(self, rename: Rename) -> None:
        tree = rename_tree(rename_parameters(self.tree, renamer(rename)), rename)[0]
        names, origins = Names(), {}

        def renamed(node: Any, path: str, rank: int | None) -> Any:
            if isinstance(node, Stored):
                name = names.new(path, rank)
                origins[name] = self._origins.get(node.name, node.name)
                return node.named(name)
            if isinstance(node, SavedPerRank):
                return rebuild(node, ((saver, renamed(own, path, saver)) for saver, own in node.items()))
            pairs = [(key, renamed(child, join(path, key), rank)) for key, child in children(node)]
            return rebuild(node, pairs if isinstance(node, dict) else dict(pairs).values()) if pairs else node

        self.tree = renamed(tree, "", None)
        self._origins = origins

    def flat(self) -> dict[str, Any]:
        """Each leaf by its dotted path, which is the same in every format. Empty dicts are left out."""
        names = Names()
        return {
            names.keep(path): leaf
            for path, leaf in leaves(self.tree)
            if not (isinstance(leaf, dict) and not leaf)
        }

    def _lift(self, node: Any, path: str) -> Any:
        """Makes tensors of their own of the tensors and arrays that were pickled inside plain values."""
        if isinstance(node, dict):
            return rebuild(node, ((key, self._lift(child, join(path, key))) for key, child in node.items()))
        if isinstance(node, SEQUENCES):
            return rebuild(node, (self._lift(child, join(path, key)) for key, child in children(node)))
        if isinstance(node, np.ndarray):
            name, typed = self._names.keep(path), node.dtype.name in ITEMSIZES
            raw = node.view(raw_dtype(node.itemsize)) if typed else np.frombuffer(node.tobytes(), np.uint8)
            self._hold(name, raw, node.dtype.name if typed else "uint8")
            return StoredArray(name, describe_dtype(node.dtype), node.shape)
        if "torch" in sys.modules and isinstance(node, sys.modules["torch"].Tensor):
            from parakit.checkpoint.io.memory import as_raw

            name = self._names.keep(path)
            self._hold(name, as_raw(node), dtype_name(node.dtype))
            return Stored(name)
        return node

    def _hold(self, name: str, raw: np.ndarray, dtype: str) -> None:
        self._held[name] = raw, TensorSpec(raw.shape, dtype, Layout(Mesh(rank=1)))


def matches(name: str, pattern: str) -> bool:
    """Whether a dotted name is this one, lies below it, or fits it as a `*` pattern."""
    return name == pattern or name.startswith(f"{pattern}.") or fnmatchcase(name, pattern)


def as_patterns(patterns: Patterns) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    if not all(isinstance(pattern, str) for pattern in listed):
        raise CheckpointError(
            f"only and exclude take dotted names or patterns, such as 'model', not {patterns!r}."
        )
    return [pattern.rstrip(".") for pattern in listed]


def require_matches(only: Patterns, exclude: Patterns, used: set[str], checkpoint: Backend) -> None:
    """A pattern that matches nothing is a typo far more often than it is meant."""
    for pattern in as_patterns(only) + as_patterns(exclude):
        if pattern not in used:
            tops = list(dict.fromkeys(str(key).partition(".")[0] for key in checkpoint.tree))
            near = similar_name(pattern, [*tops, *checkpoint.tensors])
            hint = f"Did you mean {near!r}?" if near else f"Its names start with: {', '.join(tops[:10])}."
            raise CheckpointError(f"Nothing in {checkpoint.path} matches {pattern!r}. {hint}")


def _is_leaf(node: Any, path: str) -> bool:
    return next(leaves(node, path), (None, None))[1] is node and (path != "" or not isinstance(node, dict))


def _pruned(node: Any, path: str, keep: Callable[[str], bool]) -> Any:
    if _is_leaf(node, path):
        return node if keep(path) else _DROPPED
    pairs = [(key, _pruned(child, join(path, key), keep)) for key, child in children(node)]
    kept = [pair for pair in pairs if pair[1] is not _DROPPED]
    if not kept:
        return _DROPPED
    if isinstance(node, dict):
        return rebuild(node, kept)
    # What is left of a list keeps its indices, as keys.
    return rebuild(node, (child for _, child in kept)) if len(kept) == len(pairs) else dict(kept)
