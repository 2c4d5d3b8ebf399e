"""Turns a value into bytes and the plain tensors in it, to be sent to another stage."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel.activations.layouts import Peers
from parakit.sharding.parallel.activations.share import dense_strides
from parakit.sharding.parallel.activations.tensor import SplitTensor, wrap
from parakit.sharding.parallel.pipeline.absent import Absent
from parakit.tensors.compat import subclasses
from parakit.tensors.groups import default_device, process_group

Form = tuple[tuple[int, ...], torch.dtype, str]  # A shape, a dtype and a kind of device.


class Parcel(NamedTuple):
    body: bytes
    tensors: list[Tensor]


def form_of(tensor: Tensor) -> Form:
    return tuple(tensor.shape), tensor.dtype, tensor.device.type


def device_for(kind: str) -> torch.device:
    """Where this rank keeps what another rank has on that kind of device."""
    return device if (device := default_device()).type == kind else torch.device(kind)


def dumps(value: Any, refer: Callable[[Any], Any]) -> bytes:
    """Pickles a value. Where `refer` returns something for a part of it, that is pickled in its place."""

    def persistent_id(part: Any) -> Any:
        if isinstance(part, type) and not _is_importable(part):
            return None, part.__module__, part.__qualname__
        return refer(part)

    pickler = _Pickler(buffer := io.BytesIO())
    pickler.persistent_id = persistent_id  # type: ignore[method-assign]
    pickler.dump(value)
    return buffer.getvalue()


def loads(body: bytes, resolve: Callable[..., Any]) -> Any:
    """`resolve` gets the entries of each tuple that `refer` returned."""
    unpickler = _Unpickler(io.BytesIO(body))
    unpickler.persistent_load = lambda key: _class_named(*key[1:]) if key[0] is None else resolve(*key)  # type: ignore[method-assign]
    return unpickler.load()


class _Pickler(pickle.Pickler):
    """Unlike its base it takes attributes, as does the next."""


class _Unpickler(pickle.Unpickler):
    pass


@cache
def _is_importable(kind: type) -> bool:
    parts = kind.__qualname__.split(".")
    module: object = sys.modules.get(kind.__module__)
    found = reduce(lambda scope, name: getattr(scope, name, None), parts, module)
    return found is kind or kind.__module__ == "builtins"


def _class_named(module: str, name: str) -> type:
    """A class defined in a function or a cell. Every rank has defined it too, maybe several times."""
    level, seen, found = [object], set[type](), None
    while level:
        level = [sub for kind in level for sub in type.__subclasses__(kind) if sub not in seen]
        seen.update(level)
        found = next((k for k in reversed(level) if (k.__qualname__, k.__module__) == (name, module)), found)
    if found is None:
        raise ShardingError(f"An earlier stage hands on a {name}, but this rank has no such class.")
    return found


def pack(value: Any, mesh: Mesh) -> Parcel:
    """Of a split activation only this rank's share goes: the next stage's ranks split it alike."""
    tensors: list[Tensor] = []
    keys: dict[int, tuple[Any, Any]] = {}

    def key_of(tensor: Tensor) -> Any:
        if isinstance(tensor, DTensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise ShardingError(
                "Only dense tensors can go from one stage to another, and no DTensor. Leave the last module "
                "of a stage out of the plan's `outputs`, or list it in `local_outputs`."
            )
        tensor = tensor.as_zeros() if isinstance(tensor, Absent) else tensor.detach()
        if isinstance(tensor, SplitTensor):
            share = tensor.share()
            return "split", share._replace(strides=dense_strides(share.shape), offset=0), type(tensor)
        tensors.append(tensor.resolve_conj().resolve_neg().contiguous())
        return "plain", len(tensors) - 1

    def refer(part: Any) -> Any:
        if isinstance(part, Peers):
            return (
                "peers",
                _axes_of(part, mesh),
                {field.name: getattr(part, field.name) for field in fields(part)},
            )
        if not isinstance(part, Tensor):
            return None
        if id(part) not in keys:
            keys[id(part)] = part, key_of(part)
        return keys[id(part)][1]

    return Parcel(dumps(value, refer), tensors)


def unpack(parcel: Parcel, mesh: Mesh) -> Any:
    def resolve(kind: str, content: Any, detail: Any = None) -> Any:
        if kind == "peers":
            return Peers(**detail | {"name": process_group(mesh, content).group_name})
        return wrap(content, detail) if kind == "split" else parcel.tensors[content]

    return loads(parcel.body, resolve)


@cache
def _axes_of(peers: Peers, mesh: Mesh) -> tuple[str, ...]:
    places = [
        mesh.coordinate(rank) for rank in dist.get_process_group_ranks(subclasses.group_named(peers.name))
    ]
    return tuple(axis for axis in mesh.axis_names if len({place[axis] for place in places}) > 1)
