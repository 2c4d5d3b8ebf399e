"""Turns one rank's live state into a tree of plain values, and the tensors that it refers to."""

from __future__ import annotations

import copy
import pickle
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from parakit.checkpoint.state.live import ParameterName, examine, is_stateful, module_entries, parameters_in
from parakit.checkpoint.state.per_rank import PerRank
from parakit.checkpoint.state.subclasses import is_wrapper, take_apart
from parakit.checkpoint.tree import tagged_json as values
from parakit.checkpoint.tree.limits import MAX_DIMS, MAX_NESTING
from parakit.checkpoint.tree.nodes import (
    Names,
    Pickled,
    SavedOptimizer,
    SavedPerRank,
    Stored,
    StoredArray,
    TorchValue,
    join,
    leaves,
    rebuild,
)
from parakit.errors import CheckpointError
from parakit.geometry.dtypes import ITEMSIZES, dtype_name
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.tensors.describe import is_distributed, spec_of


@dataclass
class Holding:
    """Tensors by the name that they are stored under, and the specs of all their names."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    specs: ModelSpecs = field(default_factory=ModelSpecs)
    first_names: dict[Hashable, str] = field(default_factory=dict)


class _Where(NamedTuple):
    path: str
    keys: tuple[Any, ...]
    is_own: bool = False

    def child(self, key: Any) -> _Where:
        return _Where(join(self.path, key), (*self.keys, key), self.is_own)


class Capture:
    """`tree` has an empty node for each PerRank; `own_trees` has their contents, by the keys that lead there.

    `open_paths` are the modules, and the containers of stateful objects, whose keys may differ by rank.
    `in_shares` has the specs of the sharded tensors that are stored as a PerRank of their shares.
    """

    def __init__(self, state: Any, *, allow_pickle: bool, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self.shared, self.own = Holding(), Holding()
        self.own_trees: list[tuple[tuple[Any, ...], Any]] = []
        self.open_paths = {""}
        self.in_shares = ModelSpecs()
        self._allow_pickle, self._names = allow_pickle, Names()
        self._own_layout = Layout(Mesh(rank=1).with_ranks([self._rank]))
        self._parameters: dict[int, ParameterName] = {}
        self._buffers: set[int] = set()
        self._buffer_names: set[str] = set()
        self._optimizers: list[tuple[torch.optim.Optimizer, SavedOptimizer, _Where]] = []

        if isinstance(state, Mapping) and type(state) not in values.CONTAINERS and not is_stateful(state):
            state = dict(state)
        is_whole = isinstance(state, Mapping) or is_stateful(state)
        self.tree: Any = self._node(state, _Where("", ())) if is_whole else None
        if not isinstance(self.tree, dict):
            raise CheckpointError(
                f"The state must be a dict or a module, not a {type(state).__name__}. "
                'Give it a name, as in {"model": model, "step": 7}.'
            )
        # Optimizer state is named after its parameter, so optimizers wait until every module is known.
        for optimizer, node, where in self._optimizers:
            self._fill_optimizer(optimizer, node, where)
        self.shared.specs.buffers = frozenset(self._buffer_names)

    def _node(self, value: Any, where: _Where) -> Any:
        if len(where.keys) > MAX_NESTING:
            raise CheckpointError(
                f"Cannot save {where.path[:100]!r}...: it is nested beyond the limit of {MAX_NESTING} "
                "levels. Does the state contain itself?"
            )
        if isinstance(value, torch.Tensor):
            if is_wrapper(value) and not (where.is_own and is_distributed(value)):
                if is_distributed(value):
                    self.in_shares[where.path] = spec_of(value)
                return self._container(take_apart(value), where)
            return Stored(self._tensor(value, where))
        if values.is_scalar(value):
            return copy.deepcopy(value) if isinstance(value, bytearray | np.void) else value
        if _is_container(value):
            return self._container(value, where)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return self._array(value, where)
        if isinstance(value, torch.Size):
            return TorchValue("Size", tuple(value))
        if isinstance(value, torch.dtype | torch.device):
            return TorchValue(type(value).__name__, str(value).removeprefix("torch."))
        if isinstance(value, PerRank | torch.Generator) or is_stateful(value):
            self.open_paths.update(_ancestors(where))
            return self._object(value, where)
        return self._pickled(value, where)

    def _container(self, value: Any, where: _Where) -> Any:
        if isinstance(value, dict):
            keys = [key if type(key) is str else self._key(key, where) for key in value]
            items = zip(keys, value.values(), strict=True)
            return rebuild(value, ((key, self._node(child, where.child(key))) for key, child in items))
        if isinstance(value, set | frozenset):
            return type(value)(self._key(member, where) for member in value)
        return rebuild(value, (self._node(child, where.child(at)) for at, child in enumerate(value)))

    def _key(self, key: Any, where: _Where) -> Any:
        inner = _Where(where.path, (*where.keys, None), where.is_own)
        if isinstance(key, torch.Tensor | PerRank | torch.Generator) or is_stateful(key):
            raise CheckpointError(
                f"Cannot save {where.path!r}: it has a {type(key).__name__} as a key or in a set. Use names."
            )
        if isinstance(key, tuple) and _is_container(key) and len(inner.keys) <= MAX_NESTING:
            return rebuild(key, (self._key(part, inner) for part in key))
        return self._node(key, inner)

    def _object(self, value: Any, where: _Where) -> Any:
        if isinstance(value, PerRank):
            if where.is_own:
                raise CheckpointError(
                    f"Cannot save {where.path!r}: it is a PerRank inside a PerRank. Use one."
                )
            inner = _Where(where.path, (*where.keys, None), True)
            self.own_trees.append((where.keys, self._node(value.value, inner)))
            placeholder = SavedPerRank()
            placeholder.world_size = self._world_size
            return placeholder
        if isinstance(value, torch.Generator):
            return self._node(value.get_state(), where)
        if isinstance(value, torch.optim.Optimizer):
            node = SavedOptimizer()
            self._optimizers.append((value, node, where))
            return node
        if not isinstance(value, nn.Module):
            return self._node(value.state_dict(), where)
        entries = module_entries(value).by_name
        for key, name in parameters_in(value, where.path):
            self._parameters.setdefault(key, name)
        self._buffers.update(map(id, value.buffers()))
        self.open_paths.add(where.path)
        return self._container(entries, where)

    def _fill_optimizer(self, optimizer: torch.optim.Optimizer, node: SavedOptimizer, where: _Where) -> None:
        packed = optimizer.state_dict()
        held = {
            position: parameter
            for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=True)
            for position, parameter in zip(saved["params"], group["params"], strict=True)
        }
        named = {at: self._parameters[id(p)] for at, p in held.items() if id(p) in self._parameters}
        prefixes = {name.prefix for name in named.values()}
        node.prefix = prefixes.pop() if len(prefixes) == 1 else ""
        keys = {at: "".join(name).removeprefix(node.prefix) for at, name in named.items()}
        if any(map(nn.parameter.is_lazy, held.values())):
            raise CheckpointError(
                f"Cannot save {where.path!r}: it has a lazy module's parameter. Run a forward pass first."
            )
        node.parameters = {keys.get(at, at): (tuple(p.shape), dtype_name(p.dtype)) for at, p in held.items()}
        if len(node.parameters) != len(held):
            raise CheckpointError(f"Two parameters of {where.path!r} have one dotted path. Rename a key.")
        groups = [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": [keys.get(at, at) for at in group["params"]]}
            for group in packed["param_groups"]
        ]
        state = {keys.get(at, at): entry for at, entry in packed["state"].items()}
        if any(isinstance(leaf, PerRank) for _, leaf in leaves(packed)):
            raise CheckpointError(f"{where.path!r} holds a PerRank. Wrap the whole optimizer in one instead.")
        node.update(self._container({**packed, "state": state, "param_groups": groups}, where))

    def _tensor(self, tensor: torch.Tensor, where: _Where) -> str:
        examined = examine(tensor)
        if isinstance(examined, str):
            raise CheckpointError(f"Cannot save {where.path!r}: it {examined}.")
        spec = examined.spec
        if examined.is_meta:
            raise CheckpointError(f"Cannot save {where.path!r}: it is on the meta device, and has no values.")
        if len(spec.shape) >= MAX_DIMS:
            raise CheckpointError(f"Cannot save {where.path!r}: the limit is {MAX_DIMS - 1} dims.")
        if where.is_own:
            if is_distributed(tensor):
                raise CheckpointError(
                    f"Cannot save {where.path!r}: a sharded tensor needs no PerRank. Take it out of there."
                )
            spec = TensorSpec(spec.shape, spec.dtype, self._own_layout)
        holding = self.own if where.is_own else self.shared
        name = self._names.new(where.path, self._rank if where.is_own else None)
        first = holding.first_names.setdefault(examined.identity, name)
        holding.specs[name] = spec
        if first == name:
            holding.tensors[name] = tensor
        else:
            holding.specs.ties[name] = first
        if id(tensor) in self._buffers and not where.is_own:
            self._buffer_names.add(first)
        return name

    def _array(self, array: np.ndarray, where: _Where) -> StoredArray:
        data = np.require(array, requirements=["C", "W"])
        if not (data.dtype.isnative and data.dtype.kind in "biufc" and data.dtype.name in ITEMSIZES):
            data = data.reshape(-1).view(np.uint8) if data.nbytes else np.empty(0, np.uint8)
        # A dim of size 1 may have any stride even so, and torch takes only some.
        tensor = torch.from_numpy(data.reshape(-1).view(np.uint8).view(data.dtype.name).reshape(data.shape))
        return StoredArray(self._tensor(tensor, where), values.describe_dtype(array.dtype), array.shape)

    def _pickled(self, value: Any, where: _Where) -> Pickled:
        name = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        if not self._allow_pickle:
            raise CheckpointError(
                f"Cannot save {where.path!r}: a {name} cannot be stored without pickle. Turn it into plain "
                "values, give it state_dict and load_state_dict, or pass allow_pickle=True to save and load."
            )
        try:
            return Pickled(name, pickle.dumps(value))
        except Exception as error:
            raise CheckpointError(f"Cannot pickle {where.path!r}, a {name}: {error}") from error


def _is_container(value: Any) -> bool:
    if type(value) is defaultdict:
        return value.default_factory is None or value.default_factory in values.FACTORIES.values()
    return type(value) in values.CONTAINERS or values.is_namedtuple(value)


def _ancestors(where: _Where) -> list[str]:
    paths = [""]
    for key in where.keys[:-1]:
        paths.append(join(paths[-1], key))
    return paths
