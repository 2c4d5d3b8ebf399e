"""Turns saved nodes into real values."""

from __future__ import annotations

import copy
import pickle
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from parakit.checkpoint.tree import tagged_json as values
from parakit.checkpoint.tree.nodes import (
    SEQUENCES,
    Foreign,
    Pickled,
    SavedOptimizer,
    SavedPerRank,
    Stored,
    TextKeyed,
    TorchValue,
    describe,
    is_hollow,
    is_subclass,
    join,
    rebuild,
)
from parakit.errors import CheckpointError

Leaf = Callable[[Any, Any, str], Any]
"""Makes the value for a tensor or a SavedPerRank, given the value that it replaces and its path."""


class Resolver:
    def __init__(self, leaf: Leaf, allow_pickle: bool) -> None:
        self._leaf, self._allow_pickle = leaf, allow_pickle

    def build(self, node: Any, like: Any, path: str) -> Any:
        """A new value for a node. `like`, which it replaces, supplies the types that a format has lost."""
        if isinstance(node, Stored | SavedPerRank) or is_subclass(node):
            return self._leaf(node, like, path)
        if isinstance(node, dict):
            return self._mapping(node, like if isinstance(like, dict) else {}, path)
        if isinstance(node, torch.Size):
            return node
        if isinstance(node, SEQUENCES):
            likes = dict(enumerate(like)) if isinstance(like, SEQUENCES) else {}
            items = (self.build(child, likes.get(at), join(path, at)) for at, child in enumerate(node))
            same_class = values.is_namedtuple(like) and like._fields == getattr(node, "_fields", None)
            return rebuild(like if same_class else node, items)
        if isinstance(node, set | frozenset):
            return type(node)(self.build(member, None, path) for member in node)
        if isinstance(node, TorchValue):
            return node.resolve(path)
        if isinstance(node, Pickled):
            return self._unpickled(node, path)
        if isinstance(node, Foreign):
            return self.build(_inert(node, path), None, path)
        return copy.copy(node) if isinstance(node, bytearray) else node

    def _mapping(self, node: dict[Any, Any], like: dict[Any, Any], path: str) -> dict[Any, Any]:
        # MultiStepLR's milestones are a plain dict once they have gone through DCP into another format.
        was_counter = type(like) is Counter and type(node) is dict and all(type(key) is str for key in node)
        if isinstance(node, TextKeyed) or was_counter:
            keys, kind = _typed_keys(node, like), like if type(like) in values.CONTAINERS else {}
        else:
            keys = [key if type(key) is str else self.build(key, None, path) for key in node]
            kind = {} if isinstance(node, SavedOptimizer) else node
        items = zip(keys, node.values(), strict=True)
        built = {key: self.build(child, like.get(key), join(path, key)) for key, child in items}
        if isinstance(node, TextKeyed):
            _refill_hollows(built, like)
        return rebuild(kind, built.items())

    def _unpickled(self, node: Pickled, path: str) -> Any:
        if not self._allow_pickle:
            raise CheckpointError(
                f"{path!r} is a pickled {node.type_name}, and unpickling can run any code. If you trust this "
                "checkpoint, pass allow_pickle=True; else load only its other keys."
            )
        try:
            return pickle.loads(node.data)
        except Exception as error:
            raise CheckpointError(f"Cannot unpickle {path!r}, a {node.type_name}: {error!r}") from error


def _refill_hollows(built: dict[Any, Any], like: dict[Any, Any]) -> None:
    """Puts back the empty dicts that flattening has dropped, such as the `lr_lambdas` of a LambdaLR."""
    for key, value in like.items():
        if key not in built and is_hollow(value):
            built[key] = copy.deepcopy(value)
        elif type(value) is type(built.get(key)) is list and is_hollow(tail := value[len(built[key]) :]):
            built[key] += copy.deepcopy(tail)


def _typed_keys(node: dict[str, Any], like: dict[Any, Any]) -> list[Any]:
    known = {str(key): key for key in like}
    numbered = bool(like) and all(type(key) is int for key in like)
    return [
        known.get(text, int(text) if numbered and text.removeprefix("-").isdecimal() else text)
        for text in node
    ]


def _inert(node: Foreign, path: str) -> dict[Any, Any]:
    if node.content is None:
        raise CheckpointError(
            f"{path!r} is a {describe(node)}, and parakit never runs code from a checkpoint. Load "
            f"the other top-level keys, or drop it with rename={{{path!r}: None}}. If you trust the file, "
            "torch.load(..., weights_only=False) rebuilds it."
        )
    warnings.warn(
        f"{path!r} was a {node.type_name}. parakit runs no code from a checkpoint, so it becomes a dict.",
        stacklevel=2,
    )
    return node.content
