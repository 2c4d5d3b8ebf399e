"""One stage's forward pass of one microbatch.

Every stage runs the model's own forward from its start, so positions, masks and the settings of each layer
are those of the plain model. What depends on the batch alone is computed by every stage. Everything else is
on a tape: each call of a block, and each operation around the blocks on a parameter, on a random number or
on what came of those. A stage first replays the tape of the earlier stages, which computes nothing. It then
runs and records, and leaves at the first call that belongs to a later stage.

The tape has shapes and no values. Those go along only for the arguments of that call, and for the tensors
that a later stage has been found to need. Any other is `Absent`, so it cannot be used unnoticed.
"""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parakit.errors import ShardingError
from parakit.sharding.parallel.pipeline.absent import Absent, Slot
from parakit.sharding.parallel.pipeline.calls import BlockCall, Call, OperationCall, Segment, tensors_among
from parakit.sharding.parallel.pipeline.parcels import device_for, form_of, loads
from parakit.sharding.plan.mentions import METADATA
from parakit.tensors.compat.pipelines import base_of, draws_random_numbers, in_custom_function, suspended
from parakit.tensors.compat.steps import version_of
from parakit.tensors.nested import apply_to_tensors

Label = tuple[str, int, str, int]  # The last block, its how-manyth call, an operation after it and its count.
Entry = tuple[Label, bytes]


class Leave(BaseException):
    """Ends a stage's forward pass. The model's own `except Exception` lets it through."""


@dataclass
class Handover:
    """What one stage gives the next."""

    entries: list[Entry] = field(default_factory=list)
    values: dict[Slot, Tensor] = field(default_factory=dict)
    overlapping: list[Slot] = field(default_factory=list)  # They shared memory before they were sent.


@dataclass(frozen=True)
class Away:
    """A tensor of the model that this rank does not hold."""

    name: str
    last_stage: int
    dtype: torch.dtype  # While the model runs.


@dataclass(frozen=True)
class Surroundings:
    """What a stage's passes have in common. `away` and `buffers` go by the tensors' ids."""

    stage: int
    is_last: bool
    runs_later_stage: bool  # Whether this rank does.
    trains: bool
    modules: Mapping[str, nn.Module]
    names: Mapping[nn.Module, str]
    away: Mapping[int, Away]
    buffers: set[int]
    needs: Mapping[Slot, int]  # The last stage that needs each.
    on_miss: Callable[[Slot], None]


class Tape(TorchFunctionMode):
    """`handover` is filled when `Leave` is raised."""

    def __init__(self, around: Surroundings, received: Handover) -> None:
        super().__init__()
        self._around, self._received = around, received
        self._pending = deque(received.entries)
        self.handover = Handover(list(received.entries))
        self.is_watching = False
        self.replayed_modules: list[nn.Module] = []  # One for each call that an earlier stage has made.
        self._slots: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._replayed: dict[Slot, Tensor] = {}
        self._written: list[weakref.ref[Tensor]] = []
        self._stand_ins: dict[Slot, Tensor] = {}
        self._undo: list[Callable[[], None]] = []
        self._versions = [version_of(received.values[slot]) for slot in received.overlapping]
        self._calls: Counter[str] = Counter()
        self._label: Label = ("", 0, "", 0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the model's forward, and the loss."""
        before, self.is_watching = self.is_watching, True
        try:
            with self:
                yield
        finally:
            self.is_watching = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        if name in METADATA:
            away = self._around.away.get(id(args[0])) if name == "dtype" else None
            return func(*args, **kwargs) if away is None else away.dtype
        tensors = tensors_among(args, kwargs)
        if not any(map(self._is_taped, tensors)) and not draws_random_numbers(name):
            return func(*args, **kwargs)
        self._label = (*self._label[:2], name, self._label[3] + 1)
        return self._run(OperationCall(tensors), func, args, kwargs)

    def call_block(self, segment: Segment, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a block, or another module with tensors, or replays its call."""
        self._calls[segment.name] += 1
        self._label = (segment.name, self._calls[segment.name], "", 0)
        self.is_watching = False
        try:
            with suspended(self):
                if self._pending:
                    self.replayed_modules.append(segment.module)
                elif not segment.runs_on(self._around.stage):
                    self._hand_on(segment.name, max(segment.stages), tensors_among(args, kwargs))
                return self._run(BlockCall(segment, args, kwargs), forward, args, kwargs)
        finally:
            self.is_watching = True

    def is_replayed(self, tensor: Tensor) -> bool:
        """Whether an earlier stage has made it."""
        return isinstance(tensor, Absent) or self._slot_of(tensor) in self._replayed

    def end(self, output: Any) -> None:
        """To be called when the model's forward has returned. Only the last stage goes on to the loss."""
        if self._pending:
            self._refuse_other_path("the end of the model")
        if not self._around.is_last:
            self._leave(tensors_among((output,), {}))

    def close(self) -> None:
        """Takes back what must not outlast this pass."""
        while self._undo:
            self._undo.pop()()
        self._replayed.clear()

    def check_overlaps(self) -> None:
        received = self._received
        if self._versions != [version_of(received.values[slot]) for slot in received.overlapping]:
            raise ShardingError(
                f"Stage {self._around.stage} gets two tensors that share memory, and writes to one in place, "
                "which the other would not see. Write out of place, or clone one of them."
            )

    def _run(self, call: Call, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._pending:
            return self._replay(call)
        tensors = tensors_among(args, kwargs)
        for tensor in tensors:
            if (away := self._around.away.get(id(tensor))) is not None:
                self._hand_on(away.name, away.last_stage, tensors)
        if self._stand_ins and not in_custom_function() and any(isinstance(x, Absent) for x in tensors):
            args, kwargs = apply_to_tensors(self._in_place_of, (args, kwargs))
        if self._around.is_last:
            return function(*args, **kwargs)
        call.begin()
        result = function(*args, **kwargs)
        self._record(call, result)
        return result

    def _record(self, call: Call, result: Any) -> None:
        changes, written = call.effects()
        targets = [(x, self._add(base_of(x), -1 - n)) for n, x in enumerate(written) if not self._is_taped(x)]
        self._written += [weakref.ref(base_of(tensor)) for tensor, _ in targets]
        unwritten = {id(tensor) for tensor, _ in targets}
        count = 0

        def refer(part: Any) -> Any:
            nonlocal count
            if isinstance(part, nn.Module) and part in self._around.names:
                return "module", self._around.names[part]
            if (slot := self._slot_of(part)) is not None and id(part) not in unwritten:
                return "slot", slot
            if (path := call.path_of(part)) is not None:
                return "path", path
            if isinstance(part, Tensor):
                count += 1
                return "new", self._add(part, count), form_of(part)
            return None

        self.handover.entries.append((self._label, call.pickled(result, changes, targets, refer)))
        for change in changes:
            # A list that the model collects tensors in is emptied at the end, where this stage never gets.
            if isinstance(change.added, list) and call.outlasts(change.container):
                slots = [self._slot_of(tensor) for tensor in tensors_among(change.added, {})]
                is_read = not call.is_of_hook(change.container) or not self._around.needs.keys().isdisjoint(
                    slots
                )
                if self._around.runs_later_stage or (slots and is_read):
                    self._undo.append(change.undoing())

    def _replay(self, call: Call) -> Any:
        label, body = self._pending.popleft()
        if label != self._label:
            self._pending.appendleft((label, body))
            self._refuse_other_path(_in_words(self._label))

        def resolve(kind: str, key: Any, form: Any = None) -> Any:
            if kind == "new":
                self._note(self._arrival(key, form), key)
            if kind == "module":
                return self._around.modules[key]
            return call.follow(key) if kind == "path" else self._replayed[key]

        result, changes, targets = loads(body, resolve)
        self._undo += call.repeat(changes)
        for tensor, slot in targets:
            if tensor is not None:
                self._note(base := base_of(tensor), slot)
                self._written.append(weakref.ref(base))
                if slot in self._received.values and not call.is_done_here(tensor):
                    with torch.set_grad_enabled(self._around.trains):
                        base.copy_(self._received.values[slot])
        return result

    def _arrival(self, slot: Slot, form: Any) -> Tensor:
        value, on_use = self._received.values.get(slot), self._around.on_miss
        if value is not None:
            if not (value.requires_grad and in_custom_function()):
                return value
            # The function would put its own backward in the place of the way back to the earlier stage.
            self._stand_ins[slot], on_use = value, _refuse_stand_in
        return Absent(form[0], form[1], device_for(form[2]), slot, on_use)

    def _in_place_of(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.get(tensor.slot, tensor) if isinstance(tensor, Absent) else tensor

    def _add(self, tensor: Tensor, number: int) -> Slot:
        self._register(tensor, slot := (*self._label, number))
        return slot

    def _note(self, tensor: Tensor, slot: Slot) -> None:
        self._replayed[slot] = tensor
        self._register(tensor, slot)
        if slot in self._stand_ins:
            self._register(self._stand_ins[slot], slot)

    def _register(self, tensor: Tensor, slot: Slot) -> None:
        self._slots[id(tensor)] = weakref.ref(tensor), slot
        if self._around.needs.get(slot, 0) > self._around.stage and not isinstance(tensor, Absent):
            self.handover.values[slot] = tensor

    def _slot_of(self, value: Any) -> Slot | None:
        known = self._slots.get(id(value))
        return known[1] if known is not None and known[0]() is value else None

    def _is_taped(self, tensor: Tensor) -> bool:
        around = self._around
        if (
            isinstance(tensor, nn.Parameter | Absent)
            or id(tensor) in around.away
            or id(tensor) in around.buffers
        ):
            return True
        return self._slot_of(tensor) is not None or self._slot_of(base_of(tensor)) is not None

    def _hand_on(self, name: str, last_stage: int, tensors: list[Tensor]) -> NoReturn:
        stage = self._around.stage
        if last_stage <= stage:
            raise ShardingError(
                f"Stage {stage} needs {name!r}, which lies on stage {last_stage}. If that is a block, the "
                "model does not run its blocks once in a row: choose `cuts` that keep such blocks together. "
                f"For anything else, name all stages that use it, as in Pipeline(..., place={{{name!r}: "
                f"{(last_stage, stage)}}})."
            )
        if self._around.trains and in_custom_function():
            raise ShardingError(
                f"Cannot cut the model before {name!r}: it is called within an autograd.Function, such as a "
                "reentrant checkpoint. Pass use_reentrant=False, or use the plan's `recompute`."
            )
        self._leave(tensors)

    def _leave(self, tensors: list[Tensor]) -> NoReturn:
        values = self.handover.values
        for tensor in (*map(self._in_place_of, tensors), *(ref() for ref in self._written)):
            if (
                (slot := self._slot_of(tensor)) is not None
                and tensor is not None
                and not isinstance(tensor, Absent)
            ):
                values[slot] = tensor
        bases = Counter(id(base_of(tensor)) for tensor in values.values())
        shared = {slot for slot, tensor in values.items() if bases[id(base_of(tensor))] > 1}
        shared.update(self._received.overlapping)
        self.handover.overlapping = [slot for slot in values if slot in shared]
        raise Leave

    def _refuse_other_path(self, found: str) -> NoReturn:
        raise ShardingError(
            f"The stages take different paths through the model: stage {self._around.stage} has come to "
            f"{found}, where an earlier one came to {_in_words(self._pending[0][0])}. Give all stages the "
            "same batch, settings and mode, and let the code around the blocks depend on nothing else."
        )


def _in_words(label: Label) -> str:
    block, _, operation, _ = label
    return f"`{operation}` {f'after {block!r}' if block else 'at the start'}" if operation else repr(block)


def _refuse_stand_in(slot: Any) -> NoReturn:
    raise ShardingError(
        f"The result of an autograd.Function with {_in_words(slot[:4])} goes to a later stage in a way that "
        "would lose its gradient. Call that function within a block, or clone its result."
    )
