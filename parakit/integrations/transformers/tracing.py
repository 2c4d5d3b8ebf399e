"""Finds out where each element of a converted tensor comes from, by running the conversion on meta tensors.

Cuts, joins and transposes are followed exactly. After any other operator only the sources are known, and the
tensor has to be computed from them: an unknown conversion costs reads, and never gives a wrong value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parakit.checkpoint.formats.converted.recipes import Move
from parakit.geometry.box import Box
from parakit.geometry.dtypes import dtype_name
from parakit.geometry.spec import TensorSpec
from parakit.tensors.compat.op_watching import OpWatcher

Moves = tuple[Move, ...]


class Origin(NamedTuple):
    """`moves` is empty if the tensor has to be computed."""

    shape: tuple[int, ...]
    dtype: str
    sources: frozenset[str]
    moves: Moves


def trace(
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], stored: Mapping[str, TensorSpec]
) -> dict[str, Origin]:
    """The origin of each tensor that `convert` makes of the stored ones."""
    tracer, inputs = _Tracer(), {}
    for name, spec in stored.items():
        inputs[name] = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
        tracer.note(inputs[name], frozenset([name]), (Move.whole(name, spec.shape),))
    with OpWatcher(tracer.follow):
        outputs = convert(inputs)
    return {name: tracer.result(tensor) for name, tensor in outputs.items()}


class _Tracer:
    def __init__(self) -> None:
        self._origins: dict[int, tuple[Tensor, Origin]] = {}  # The tensors are kept, so ids stay unique.
        self._written: set[str] = set()

    def note(self, tensor: Tensor, sources: frozenset[str], moves: Moves) -> None:
        self._origins[id(tensor)] = (
            tensor,
            Origin(tuple(tensor.shape), dtype_name(tensor.dtype), sources, moves),
        )

    def origin(self, tensor: Tensor) -> Origin:
        if id(tensor) not in self._origins:
            self.note(tensor, frozenset(), ())
        return self._origins[id(tensor)][1]

    def result(self, tensor: Tensor) -> Origin:
        """A write in place shows through every view, so nothing that took part in one counts as moved."""
        origin = self.origin(tensor)
        if origin.moves and self._written.isdisjoint(origin.sources):
            return origin
        return origin._replace(sources=origin.sources | self._written, moves=())

    def follow(self, operator: str, arguments: dict[str, Any], result: Any, mutates: bool) -> None:
        inputs = [self.origin(tensor) for value in arguments.values() for tensor in _tensors(value)]
        outputs = list(_tensors(result))
        sources = frozenset[str]().union(*(origin.sources for origin in inputs))
        if mutates:
            self._written |= sources
        moves: Sequence[Moves] = [()] * len(outputs)
        dtypes = {origin.dtype for origin in inputs} | {dtype_name(tensor.dtype) for tensor in outputs}
        if operator in _RULES and len(dtypes) == 1 and all(origin.moves for origin in inputs):
            moves = _RULES[operator](inputs, arguments, [tuple(tensor.shape) for tensor in outputs])
        for tensor, its_moves in zip(outputs, moves, strict=True):
            self.note(tensor, sources, its_moves)


def _tensors(value: Any) -> Iterator[Tensor]:
    return (v for v in (value if isinstance(value, list | tuple) else [value]) if isinstance(v, Tensor))


Shapes = list[tuple[int, ...]]
Rule = Callable[[list[Origin], dict[str, Any], Shapes], Sequence[Moves]]


def _shifted(move: Move, dim: int, by: int) -> Move:
    offsets = list(move.box.offsets)
    offsets[dim] += by
    return move._replace(box=Box(offsets, move.box.sizes))


def _cut(origin: Origin, dim: int, start: int, size: int) -> Moves:
    offsets, sizes = [0] * len(origin.shape), list(origin.shape)
    offsets[dim], sizes[dim] = start, size
    parts = (move.within(Box(offsets, sizes)) for move in origin.moves)
    return tuple(_shifted(part, dim, -start) for part in parts if part)


def _arranged(moves: Moves, order: Sequence[int | None]) -> Moves:
    """Dim i becomes what dim `order[i]` was; None is a new dim. Those left out have one element."""

    def pick(values: Sequence[Any], new: Any) -> tuple[Any, ...]:
        return tuple(new if dim is None else values[dim] for dim in order)

    return tuple(
        move._replace(box=Box(pick(move.box.offsets, 0), pick(move.box.sizes, 1)), dims=pick(move.dims, None))
        for move in moves
    )


def _same(inputs: list[Origin], arguments: dict[str, Any], shapes: Shapes) -> list[Moves]:
    return [inputs[0].moves]


def _reshape(inputs: list[Origin], arguments: dict[str, Any], shapes: Shapes) -> list[Moves]:
    """Only dims of one element may come and go."""
    old, new = inputs[0].shape, shapes[0]
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        return [()]
    long_dims = (dim for dim, size in enumerate(old) if size != 1)
    return [_arranged(inputs[0].moves, [None if size == 1 else next(long_dims) for size in new])]


def _permute(inputs: list[Origin], arguments: dict[str, Any], shapes: Shapes) -> list[Moves]:
    order = list(arguments.get("dims", range(len(shapes[0]))))
    if "dims" not in arguments and len(order) > 1:
        one, other = arguments.get("dim0", 0), arguments.get("dim1", 1)
        order[one], order[other] = order[other], order[one]
    return [_arranged(inputs[0].moves, order)]


def _slice(inputs: list[Origin], arguments: dict[str, Any], shapes: Shapes) -> list[Moves]:
    dim = arguments["dim"]
    kept = range(inputs[0].shape[dim])[arguments["start"] : arguments["end"] : arguments["step"]]
    return [_cut(inputs[0], dim, kept.start, len(kept)) if kept.step == 1 else ()]


def _split(inputs: list[Origin], arguments: dict[str, Any], shapes: Shapes) -> list[Moves]:
    dim = arguments["dim"]
    sizes = [shape[dim] for shape in shapes]
    return [
        _cut(inputs[0], dim, end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)
    ]


def _select(inputs: list[Origin], arguments: dict[str, Any], shapes: Shapes) -> list[Moves]:
    """One index of a dim, or each in turn."""
    order = list(range(len(inputs[0].shape)))
    dim = order.pop(arguments["dim"])
    indices = [arguments["index"] % inputs[0].shape[dim]] if "index" in arguments else range(len(shapes))
    return [_arranged(_cut(inputs[0], dim, index, 1), order) for index in indices]


def _cat(inputs: list[Origin], arguments: dict[str, Any], shapes: Shapes) -> list[Moves]:
    dim = arguments["dim"]
    if any(0 in origin.shape for origin in inputs):
        return [()]
    starts = accumulate((origin.shape[dim] for origin in inputs), initial=0)
    placed = zip(inputs, starts, strict=False)
    return [tuple(_shifted(move, dim, start) for origin, start in placed for move in origin.moves)]


def _stack(inputs: list[Origin], arguments: dict[str, Any], shapes: Shapes) -> list[Moves]:
    dim = arguments["dim"] % len(shapes[0])
    order = [*range(dim), None, *range(dim, len(shapes[0]) - 1)]
    shape = (*shapes[0][:dim], 1, *shapes[0][dim + 1 :])
    return _cat([o._replace(shape=shape, moves=_arranged(o.moves, order)) for o in inputs], arguments, shapes)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(["alias", "clone", "detach", "_to_copy"], _same),
    **dict.fromkeys(["view", "_unsafe_view", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["permute", "transpose", "t"], _permute),
    **dict.fromkeys(["split", "split_with_sizes"], _split),
    **dict.fromkeys(["select", "unbind"], _select),
    "slice": _slice,
    "cat": _cat,
    "stack": _stack,
}
