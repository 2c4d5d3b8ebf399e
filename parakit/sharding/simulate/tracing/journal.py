"""Notes what a simulated rank does, and at which place in its step."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from parakit.sharding.simulate.trace import Collective, Compute, Phase
from parakit.tensors.compat import fakes
from parakit.tensors.compat.autograd import in_backward


class Place(NamedTuple):
    """The fields by which a Span is known."""

    phase: Phase
    microbatch: int | None = None
    stage: int | None = None
    block: str = ""


class Owner(NamedTuple):
    """A module's name with repeats folded, and the block that it lies in."""

    module: str = ""
    block: str = ""


class Buffer(weakref.ref[Any]):
    """One storage. Its category is final only at the end: a gradient is made before it is known as one."""

    __slots__ = ("category", "is_known", "is_of_forward", "key", "owner", "size")
    key: int
    size: int
    is_known: bool  # Whether it holds true values.
    is_of_forward: bool
    category: str
    owner: Owner


class Change(NamedTuple):
    buffer: Buffer
    bytes: int


@dataclass(eq=False)
class Issued:
    collective: Collective
    is_awaited: bool = False


class Awaited(NamedTuple):
    issued: Issued
    is_for_stream: bool  # The device waits, and the host may have issued the collective long before.


Entry = tuple[Place, Compute | Change | Issued | Awaited]


class Journal:
    """The live storages of this process, and the entries of the step in progress."""

    def __init__(self) -> None:
        self.buffers: dict[int, Buffer] = {}
        self.start()

    def start(self) -> None:
        self.entries: list[Entry] = []
        self.joins: set[tuple[str, frozenset[str]]] = set()  # A block, and those whose tensors met in it.
        self.place, self.module = Place("other"), ""
        self.calls = 0  # The dispatches since the last kernel.
        self.earlier = 0  # The microbatches of a pipeline's earlier passes in this step.
        self.is_recomputing = self.fills_gradient = self._is_in_action = False
        self._running: list[Owner] = []
        self._node_numbers, self._node_owners = [0], [Owner()]

    def add(self, event: Compute | Change | Issued | Awaited) -> None:
        self.entries.append((self.place, event))

    def buffer_of(self, tensor: Tensor) -> Buffer | None:
        """None for memory that torch did not allocate, such as numpy's."""
        return self.buffers.get(id(tensor.untyped_storage()))

    def allocated(self, tensor: Tensor, is_known: bool, category: str = "temporaries") -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self.buffers:
            buffer = self.buffers[id(storage)] = Buffer(storage, self._freed)
            buffer.key, buffer.size, buffer.is_known = id(storage), storage.nbytes(), is_known
            buffer.category, buffer.owner = category, Owner(self.module, self.place.block)
            buffer.is_of_forward = self._is_forward()
            self.add(Change(buffer, buffer.size))

    def resized(self, buffer: Buffer, size: int) -> None:
        self.locate(())
        self.add(Change(buffer, size - buffer.size))
        buffer.size, buffer.is_known = size, False

    def _freed(self, buffer: Any) -> None:
        del self.buffers[buffer.key]
        if buffer.is_of_forward and buffer.category == "temporaries" and not self._is_forward():
            buffer.category = "activations"
        self.add(Change(buffer, -buffer.size))

    def _is_forward(self) -> bool:
        return self.is_recomputing or (self.place.phase == "forward" and not in_backward())

    def locate(self, operands: Sequence[Buffer]) -> None:
        """Finds the place of the operation that is about to run. What is freed after it shares that place.

        A backward pass is in the module that made its node, and a gradient that was put off in that of its
        weight. An optimizer is in that of its operands.
        """
        is_backward = in_backward()
        number = fakes.running_node_number() if is_backward else None
        self.is_recomputing = is_backward and (bool(self._running) or torch.is_grad_enabled())
        self.fills_gradient = number == -1
        if not self._is_in_action and is_backward != (self.place.phase == "backward"):
            self.place = self.place._replace(phase="backward" if is_backward else "other", block="")
        if not self._running:
            if self.place.phase == "weights" and (weight := fakes.leaf_of_running_node()) is not None:
                self._move_to(buffer.owner if (buffer := self.buffer_of(weight)) else Owner())
            elif number is not None and number >= 0:
                self._move_to(self._node_owners[bisect_right(self._node_numbers, number) - 1])
            elif number is None and operands and self.place.phase != "forward":
                self._move_to(operands[0].owner)
        if len(operands) > 2:
            self.joins.add((self.place.block, frozenset(buffer.owner.block for buffer in operands)))

    def _move_to(self, owner: Owner) -> None:
        self.module = owner.module
        if owner.block != self.place.block:
            self.place = self.place._replace(block=owner.block)

    def go_to(self, place: Place, *, is_action: bool = False) -> None:
        """The phase of a pipeline's action lasts until the next call. Any other follows autograd."""
        self.place, self.module, self.calls, self._is_in_action = place, "", 0, is_action

    @contextmanager
    def following(self, model: nn.Module, owners: dict[nn.Module, Owner]) -> Iterator[None]:
        """Follows the calls of a model's modules. Hooks would miss what the modules' own hooks do."""
        call = nn.Module.__call__

        def followed(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (owner := owners.get(module)) is None:
                return call(module, *args, **kwargs)
            if module is model and not (self._is_in_action or self._running or in_backward()):
                last = self.place.microbatch
                self.go_to(Place("forward", 0 if last is None else last + 1))
            self._running.append(owner)
            self._enter(owner)
            try:
                return call(module, *args, **kwargs)
            finally:
                self._running.pop()
                # What its caller does between two blocks belongs to the first.
                self._enter(Owner(self._running[-1].module if self._running else "", self.place.block))

        with patch.object(nn.Module, "__call__", followed):
            yield

    def _enter(self, owner: Owner) -> None:
        self._move_to(owner)
        self._node_numbers.append(fakes.next_node_number())
        self._node_owners.append(owner)
