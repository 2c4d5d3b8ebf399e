"""Joins the `torch.save` files that ranks wrote, one each, into whole tensors."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from parakit.checkpoint.formats.torch_save.files import Dense, TorchFiles
from parakit.checkpoint.formats.torch_save.series import Series
from parakit.checkpoint.formats.torch_save.shares import Share, boxes_of
from parakit.checkpoint.stores.storage import Storage, UnsupportedError
from parakit.checkpoint.tree.nodes import SEQUENCES, SavedPerRank, children, join, rebuild
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.text import format_count

SplitDims = Mapping[str, int | Literal["first", "each"] | None]
"""By `*` pattern, of which the first that matches applies: the dim along which the ranks' tensors join;
None if all are equal; "first" to take that of the first rank; "each" to keep them all, as a PerRank."""

_UNSAID: Any = object()
_MOST_NAMES_SHOWN = 8


class RankFilesCheckpoint(TorchFiles):
    """Each series of files is one state. Several lie under their stems, such as "model" and "optim"."""

    def __init__(self, storage: Storage, series: Sequence[Series], split_dims: SplitDims | None) -> None:
        super().__init__(storage, None, (storage, series, split_dims))
        self._split_dims = _checked(split_dims)
        self._used: set[str] = set()
        self._unsaid: list[str] = []
        parsed = [{r: self._parse_rank(file, r) for r, file in enumerate(one.files)} for one in series]
        self._has_shares = any(_holds(tree, Share) for trees in parsed for tree in trees.values())
        joined = {}
        for self._series, trees in zip(series, parsed, strict=True):
            self._series.require_complete(storage.location)
            joined[self._series.stem] = self._join(trees, self._series.stem if len(series) > 1 else "")
        if len(joined) < len(series):
            raise CheckpointError(f"{storage.location} has two sets of files with one name. Keep one there.")
        self.tree = joined if len(series) > 1 else joined[series[0].stem]
        if unused := [
            pattern for pattern in self._split_dims if pattern not in self._used and pattern != "*"
        ]:
            raise CheckpointError(
                f"No plain tensor in {storage.location} matches {unused[0]!r} of split_dims."
            )
        if self._unsaid:
            raise self._ask_for_dims()

    def _join(self, nodes: dict[int, Any], path: str) -> Any:
        """One node from those of the ranks that have this path."""
        first = next(iter(nodes.values()))
        if all(isinstance(node, Share) for node in nodes.values()):
            return self._join_shares(nodes, path)
        if all(isinstance(node, Dense) for node in nodes.values()):
            return self._join_plain(nodes, path)
        if path and not any(_holds(node, Dense | Share) for node in nodes.values()):
            is_same = len({pickle.dumps(node) for node in nodes.values()}) == 1
            if is_same or not all(isinstance(n, dict) and n.keys() == first.keys() for n in nodes.values()):
                return first if is_same or _are_equal_values(nodes) else self._per_rank(nodes, path)
        if all(isinstance(node, dict) for node in nodes.values()):
            keys = dict.fromkeys(key for node in nodes.values() for key in node)
            columns = ((key, {r: node[key] for r, node in nodes.items() if key in node}) for key in keys)
            return rebuild(first, ((key, self._join(column, join(path, key))) for key, column in columns))
        if all(isinstance(node, SEQUENCES) and len(node) == len(first) for node in nodes.values()):
            items = ({rank: node[at] for rank, node in nodes.items()} for at in range(len(first)))
            return rebuild(first, (self._join(item, join(path, at)) for at, item in enumerate(items)))
        return self._per_rank(nodes, path)

    def _join_shares(self, shares: dict[int, Share], path: str) -> Any:
        files, first = self._series.files, next(iter(shares.values()))
        held: dict[Box, Dense] = {}
        with self._parsing(files[next(iter(shares))], path):
            for rank, boxes in zip(shares, boxes_of(list(shares.values())), strict=True):
                for box, view in boxes:
                    dense = Dense(view, files[rank], rank)
                    if held.setdefault(box, dense) is not dense and not self._are_equal(held[box], dense):
                        raise UnsupportedError(
                            f"it has different values for the same elements in {held[box].file} and "
                            f"{dense.file}, so these are not the shares of one tensor"
                        )
            pieces = [dense.piece(box) for box, dense in held.items()]
            return self._store(path, first.dtype, first.shape, pieces, len(files))

    def _join_plain(self, parts: dict[int, Dense], path: str) -> Any:
        pattern = next((p for p in self._split_dims if p == path or fnmatchcase(path, p)), None)
        rule = _UNSAID if pattern is None else self._split_dims[pattern]
        self._used.add(pattern or "")
        first, *others = parts.values()
        if type(rule) is int:
            return self._concatenate(list(parts.values()), rule, path)
        if rule == "each":
            return self._per_rank(parts, path)
        is_same = rule == "first" or all(self._are_equal(first, other) for other in others)
        if rule is None and not is_same:
            raise CheckpointError(
                f"{path!r} differs between the files in {self.path}, but split_dims has {pattern!r}: None, "
                'for tensors that do not. Put its dim before that, or "first" or "each" if it has none.'
            )
        if rule is _UNSAID and self._has_shares and not is_same:
            return self._per_rank(parts, path)  # What was sharded says so; this is such as an RNG state.
        # Where some tensors are split, equal parts prove nothing: a bias may be zero on every rank.
        if rule is _UNSAID and not self._has_shares and (not is_same or (others and self._split_dims)):
            self._unsaid.append(path)
        return self._store_whole(path, first, len(self._series.files))

    def _concatenate(self, parts: list[Dense], dim: int, path: str) -> Any:
        shapes, dtype = [list(part.view.shape) for part in parts], parts[0].view.dtype
        problem = ""
        if len(self._series.numbers[0]) > 1:
            problem = "the names of the files have several ranks, so their order is not known"
        elif not all(-len(shape) <= dim < len(shape) for shape in shapes):
            problem = f"it has the shape {parts[0].view.shape}"
        elif len({(p.view.dtype, *_without(p.view.shape, dim)) for p in parts}) > 1:
            problem = "its parts differ in dtype or in the other dims"
        if problem:
            raise CheckpointError(f"Cannot join {path!r} in {self.path} along dim {dim}: {problem}.")
        offsets, pieces = [0] * len(shapes[0]), []
        for part, shape in zip(parts, shapes, strict=True):
            pieces.append(part.piece(Box(offsets, shape)))
            offsets[dim] += shape[dim]
        whole = shapes[0]
        whole[dim] = offsets[dim]
        return self._store(path, dtype, tuple(whole), pieces, len(self._series.files))

    def _per_rank(self, nodes: dict[int, Any], path: str) -> SavedPerRank:
        def own(node: Any, path: str) -> Any:
            if isinstance(node, Share):
                raise CheckpointError(
                    f"Cannot join {path!r} in {self.path}: only some files have it sharded."
                )
            if isinstance(node, Dense):
                return self._store_whole(f"{path}@rank{node.rank}", node, 1)
            pairs = [(key, own(child, join(path, key))) for key, child in children(node)]
            return rebuild(node, pairs if isinstance(node, dict) else dict(pairs).values()) if pairs else node

        result = SavedPerRank({rank: own(node, path) for rank, node in nodes.items()})
        result.world_size = len(self._series.files)
        return result

    def _ask_for_dims(self) -> CheckpointError:
        # The layers of a model repeat, so their tensors are named once.
        patterns = list(dict.fromkeys(map(_with_any_number, self._unsaid)))
        shown = ", ".join(map(repr, patterns[:_MOST_NAMES_SHOWN])) + ", ..." * (
            len(patterns) > _MOST_NAMES_SHOWN
        )
        files = self._series.files
        return CheckpointError(
            f"{self.path} has one torch.save file for each of {format_count(len(files), 'rank')} "
            f"({files[0]} to {files[-1]}), as tensor parallelism leaves them, and nothing says how these "
            f"join: {shown}. Give each its dim, as in pk.open_checkpoint(folder, split_dims={{"
            f'{patterns[0]!r}: 0, ..., "*": None}}), where None stands for a tensor that all ranks have '
            "whole. load, convert and diff take the result in place of a path."
        )


def has_shares(storage: Storage, file: str) -> bool:
    """Whether a file holds a part of a sharded tensor."""
    tree = TorchFiles(storage, file, ())._parse_rank(file, 0)
    return _holds(tree, Share)


def _checked(split_dims: SplitDims | None) -> SplitDims:
    if split_dims is not None and not (
        isinstance(split_dims, Mapping)
        and all(isinstance(key, str) for key in split_dims)
        and all(type(rule) is int or rule in (None, "first", "each") for rule in split_dims.values())
    ):
        raise CheckpointError(
            'split_dims takes a dim, None, "first" or "each" for each pattern, as in '
            f'{{"*.wq.weight": 0, "*": None}}, not {split_dims!r}.'
        )
    return split_dims or {}


def _holds(node: Any, kind: Any) -> bool:
    return isinstance(node, kind) or any(_holds(child, kind) for _, child in children(node))


def _are_equal_values(nodes: dict[int, Any]) -> bool:
    """Equal values can have different pickles, by the order of a set or by what is one object."""
    first, *others = nodes.values()
    try:
        return all(type(other) is type(first) and bool(other == first) for other in others)
    except ValueError:  # numpy's answer for an array
        return False


def _without(shape: tuple[int, ...], dim: int) -> list[int]:
    return [size for at, size in enumerate(shape) if at != dim % len(shape)]


def _with_any_number(name: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))
