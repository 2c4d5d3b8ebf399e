"""Walks over nested values."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from parakit.errors import ShardingError

Nested = TypeVar("Nested")


def apply_to_tensors(fn: Callable[[torch.Tensor], Any], nested: Nested) -> Nested:
    """A copy of a nested value, with `fn(tensor)` for each tensor. Every container keeps its type.

    Where `fn` works in place and returns None, the tensor stays. Of a PackedSequence it sees the data.

    >>> pk.apply_to_tensors(lambda t: t * 2, {"x": (torch.ones(1), "label")})
    {'x': (tensor([2.]), 'label')}
    """
    return _visit(fn, set(), nested)


def _visit(fn: Callable[[torch.Tensor], Any], enclosing: set[int], value: Any) -> Any:
    """Not a closure: one that calls itself is a cycle, which would keep tensors until the next collection."""
    if isinstance(value, torch.Tensor):
        result = fn(value)
        return value if result is None else result
    if id(value) in enclosing:
        raise ShardingError(f"Cannot walk a {type(value).__name__} that contains itself.")
    enclosing.add(id(value))
    result = _rebuild(value, partial(_visit, fn, enclosing))
    enclosing.remove(id(value))
    return result


def tensors_in(nested: Any) -> list[torch.Tensor]:
    """The tensors that `apply_to_tensors` would visit."""
    tensors: list[torch.Tensor] = []
    apply_to_tensors(tensors.append, nested)
    return tensors


def _rebuild(value: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(value, PackedSequence):
        data = visit(value.data)
        # The batch sizes must stay on the CPU, and the indices must follow the data.
        indices = [None if index is None else index.to(data.device) for index in value[2:]]
        return type(value)(data, value.batch_sizes, *indices)
    if isinstance(value, MutableMapping):
        mapping = _shallow_copy(value)
        for key, entry in value.items():
            mapping[key] = visit(entry)
        return mapping
    if isinstance(value, Mapping):
        return type(value)({key: visit(entry) for key, entry in value.items()})  # type: ignore[call-arg]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)  # Calling the class would run __post_init__ again.
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, visit(getattr(value, field.name)))
        return record
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        sequence = copy.copy(value)
        for index, entry in enumerate(value):
            sequence[index] = visit(entry)
        return sequence
    if isinstance(value, tuple | set | frozenset):
        entries = [visit(entry) for entry in value]
        return type(value)(*entries) if hasattr(value, "_fields") else type(value)(entries)
    return value


def _shallow_copy(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    result = copy.copy(mapping)
    if not isinstance(mapping, dict):  # Its entries are in an attribute, which the copy still shares.
        for name, attribute in getattr(mapping, "__dict__", {}).items():
            if isinstance(attribute, dict | list):
                vars(result)[name] = copy.copy(attribute)
    return result


def replace_prefix(state_dict: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    """A copy of a state dict, in its order, in which keys that start with `old` start with `new`.

    >>> pk.replace_prefix({"module.weight": 1, "step": 2}, "module.", "")
    {'weight': 1, 'step': 2}
    """
    if not isinstance(state_dict, Mapping):
        raise ShardingError(f"Expected a state dict, not a {type(state_dict).__name__}. Call .state_dict().")

    def rename(key: Any) -> Any:
        return new + key.removeprefix(old) if isinstance(key, str) and key.startswith(old) else key

    sources: dict[Any, Any] = {}
    for key in state_dict:
        if (first := sources.setdefault(rename(key), key)) != key:
            raise ShardingError(
                f"Replacing the prefix {old!r} by {new!r} would give both {first!r} and {key!r} the name "
                f"{rename(key)!r}. Remove one of them, or choose another prefix."
            )
    result: Any = OrderedDict() if isinstance(state_dict, OrderedDict) else {}
    result.update({key: state_dict[source] for key, source in sources.items()})
    # Modules read their version from here when they load. Its keys are their names, with no closing dot.
    if isinstance(result, OrderedDict) and (versions := getattr(state_dict, "_metadata", None)):
        prefixes = {f"{name}." if name else "": version for name, version in versions.items()}
        moved_last = sorted(prefixes, key=lambda prefix: prefix.startswith(old))
        vars(result)["_metadata"] = OrderedDict(
            (rename(prefix).removesuffix("."), prefixes[prefix]) for prefix in moved_last
        )
    return result
