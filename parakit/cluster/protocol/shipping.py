"""Values on their way between the notebook and the ranks."""

from __future__ import annotations

import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from parakit.cluster.protocol.cell_names import SOURCE_LABELS, label_of
from parakit.errors import ParakitError
from parakit.geometry.box import Box
from parakit.geometry.spec import TensorSpec


class Source(NamedTuple):
    """Code that is in no file, and what to call it."""

    label: str
    text: str


class Parcel(NamedTuple):
    """A pickled value, with the source of its functions for tracebacks."""

    what: str
    data: bytes
    sources: dict[str, Source]


class Part(NamedTuple):
    """Stands in for a distributed tensor: its place in the value, and this rank's share of it."""

    serial: int
    local: Any = None
    spec: TensorSpec | None = None
    pieces: tuple[tuple[Box, Any], ...] = ()


class RankGlobals(dict[str, Any]):
    """The globals of a shipped function. A name that the notebook lacks is looked up on the rank."""

    def __missing__(self, name: str) -> Any:
        return vars(sys.modules["__main__"])[name]


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, Source] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value.__globals__.get("__name__") == "__main__":
            self.globals_ref.setdefault(id(value.__globals__), RankGlobals(__name__="__main__"))
        if isinstance(value, types.CodeType):
            name = value.co_filename
            if name not in self.sources and not os.path.exists(name):
                self.sources[name] = Source(label_of(name), "".join(linecache.getlines(name)))
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file's name.
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, torch.nn.Parameter):
            return _reduce_tensor(value, torch)
        return super().reducer_override(value)


def _reduce_tensor(tensor: Any, torch: Any) -> Any:
    """A GPU tensor would make its receiver claim that GPU, so it travels on the CPU."""
    if not tensor.is_cuda or isinstance(tensor, torch.nn.Parameter):
        return NotImplemented
    return tensor.detach().cpu().requires_grad_(tensor.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def pack(value: Any, what: str, stand_in: Callable[[Any], Any] | None = None) -> Parcel:
    """Pickles a value. Wherever `stand_in` returns something else than None, that is sent instead."""
    file = io.BytesIO()
    packer = _Packer(file)
    if stand_in:
        packer.persistent_id = stand_in
    try:
        packer.dump(value)
    except ParakitError:
        raise
    except Exception as error:
        raise ParakitError(
            f"Cannot ship {what}: {error}. Open files, locks, generators, process groups and sharded modules "
            "cannot leave their process, nor can a function that uses one. Send the plain values instead, "
            "such as a state_dict()."
        ) from None
    return Parcel(what, file.getvalue(), packer.sources)


def unpack(parcel: Parcel, restore: Callable[[Any], Any] | None = None) -> Any:
    """The value of a parcel. `restore` turns each stand-in into a value."""
    for name, source in parcel.sources.items():
        remember_source(name, source)
    unpickler = pickle.Unpickler(io.BytesIO(parcel.data))
    if restore:
        unpickler.persistent_load = restore  # type: ignore[method-assign]
    try:
        return unpickler.load()
    except Exception as error:
        raise ParakitError(
            f"Cannot unpack {parcel.what}: {type(error).__name__}: {error}. "
            "The modules that it needs must be importable both in the notebook and on the ranks."
        ) from None


def remember_source(name: str, source: Source) -> None:
    """Lets tracebacks quote code that is in no file."""
    if source.text:
        SOURCE_LABELS[name] = source.label
        linecache.cache[name] = (len(source.text), None, source.text.splitlines(keepends=True), name)
