"""Reads from a method's bytecode in which order it names a module's layers and tensors."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, nn

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
# What can be read of a tensor without its values.
METADATA = frozenset(
    [
        "shape",
        "size",
        "dim",
        "ndim",
        "numel",
        "dtype",
        "device",
        "layout",
        "is_floating_point",
        "is_complex",
        "is_cuda",
        "is_cpu",
        "is_meta",
        "is_nested",
        "is_sparse",
        "itemsize",
        "element_size",
        "__len__",
    ]
)


class Mention(NamedTuple):
    """`self.a.b` names the module b, its tensor `attribute`, or its method `attribute`."""

    module: nn.Module
    attribute: str | None
    loop: int | None  # Tells apart the outermost loops of a method. What a loop runs over is in it.


def mentions(module: nn.Module, method: str, kinds: tuple[type, ...] | None = None) -> Iterator[Mention]:
    """In the order of their use. Those that only read a size or a setting are left out."""
    kinds = tuple(kind for kind in kinds or type(module).__mro__ if method in vars(kind))
    code = getattr(inspect.unwrap(vars(kinds[0])[method]), "__code__", None) if kinds else None
    for chain, loop in _chains(code, code.co_varnames[0]) if code and code.co_argcount else ():
        if chain == ("super", method):
            inherited = mentions(module, method, kinds[1:]) if kinds[1:] else ()
            yield from (
                each if each.loop is None else each._replace(loop=-1 - each.loop) for each in inherited
            )
        elif (found := _follow(module, chain[chain[0] == "super" :])) is not None:
            yield Mention(*found, loop)


def _follow(holder: nn.Module, chain: tuple[str, ...]) -> tuple[nn.Module, str | None] | None:
    for depth, name in enumerate(chain):
        if inspect.isfunction(getattr(type(holder), name, None)):
            return holder, name
        inner: Any = None if hasattr(type(holder), name) else getattr(holder, name, None)
        if not isinstance(inner, nn.Module):
            is_used = isinstance(inner, Tensor) and METADATA.isdisjoint(chain[depth + 1 : depth + 2])
            return (holder, name) if is_used else None
        holder = inner
    return holder, None


@lru_cache(maxsize=256)
def _chains(code: CodeType, own_name: str) -> list[tuple[tuple[str, ...], int | None]]:
    """Each row of attributes of `self` or of `super()`, with its loop."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PRECALL")]
    loops = _loops(steps)
    found: list[tuple[int, tuple[str, ...], int | None]] = []
    for index, step in enumerate(steps):
        loop = next((start for start, end in loops if start <= step.offset <= end), None)
        if isinstance(step.argval, CodeType):  # A comprehension, or a function within this one.
            found += [(index, chain, loop) for chain, _ in _chains(step.argval, own_name)]
        if step.opname == "LOAD_GLOBAL" and step.argval == "super":
            end = next((at for at in range(index, len(steps)) if steps[at].opname in _ATTRIBUTE_LOADS), index)
            found.append((_use_of(steps, end), ("super", steps[end].argval), loop))
        loaded = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,)
        if ("LOAD_FAST" not in step.opname and step.opname != "LOAD_DEREF") or loaded != (own_name,):
            continue
        end = index + 1
        while steps[end].opname in _ATTRIBUTE_LOADS[:2]:
            end += 1
        is_tested = "POP_JUMP" in steps[end].opname or steps[end].opname == "TO_BOOL"
        if end > index + 1 and not is_tested and (loop is not None or steps[index - 1].argval != "len"):
            found.append(
                (_use_of(steps, end - 1), tuple(each.argval for each in steps[index + 1 : end]), loop)
            )
    return [(chain, loop) for _, chain, loop in sorted(found, key=lambda each: each[0])]


def _use_of(steps: list[dis.Instruction], index: int) -> int:
    """The innermost call that a name is part of. In `self.head(self.body(x))` the head comes last."""
    name: Any = steps[index].positions
    if None not in name:
        end = name.end_lineno, name.end_col_offset
        for at in range(index, len(steps)):
            call: Any = steps[at].positions
            is_call = steps[at].opname.startswith("CALL") and None not in call
            if is_call and (call.lineno, call.col_offset) < end <= (call.end_lineno, call.end_col_offset):
                return at
    return index


def _loops(steps: list[dis.Instruction]) -> list[tuple[int, int]]:
    """The offsets of each loop, from the statement that starts it. Outer ones come first."""
    loops = []
    for index, step in enumerate(steps):
        if step.opname == "FOR_ITER":
            while index and not steps[index - 1].opname.startswith(("STORE_", "POP_", "RESUME")):
                index -= 1
            loops.append((steps[index].offset, step.argval - 1))
    return loops
