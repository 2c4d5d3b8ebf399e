"""Watches how far training gets in a cell, so that the ranks can be compared after a fault."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from parakit.cluster.protocol.messages import Changes, Gate, GateAnswer, Phase
from parakit.cluster.rank.collectives.operations import Operations
from parakit.cluster.rank.interrupts import Interrupts, atomic
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.recovery.randomness import RandomMark
from parakit.cluster.rank.recovery.samples import Mark
from parakit.cluster.rank.recovery.unwatched import codes_in
from parakit.cluster.rank.recovery.updates import (
    GradientEdits,
    HandUpdates,
    ParameterEdits,
    any_changed,
    parameters_of,
    search,
)
from parakit.cluster.rank.solitude import is_alone
from parakit.tensors.compat import steps
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.trials import in_trial


class Training:
    """Counts backward passes and steps, and holds each optimizer step until all ranks are ready for it.

    `rank/patches.py` has torch call it.
    """

    def __init__(self, link: Link, interrupts: Interrupts, operations: Operations) -> None:
        self._link, self._interrupts, self._operations = link, interrupts, operations
        self._answers = link.inbox(GateAnswer)
        self._counts: Counter[str] = Counter()
        self._by_hand, self._edits = HandUpdates(self._counts), GradientEdits()
        self._parameters, self._passes = ParameterEdits(), 0
        self._random = RandomMark()

    def begin(self, *, runs_code: bool) -> None:
        self._counts.clear()
        self._passes = 0
        self._by_hand.mark()
        self._parameters.mark()
        self._edits.mark()
        if runs_code:
            self._random = RandomMark()

    def progress(self, error: BaseException | None) -> dict[str, int]:
        self._by_hand.count()
        return dict(self._counts) | self._edits.counts()

    def changes(self) -> Changes:
        """What has changed since the last optimizer step. It takes a while, so it is asked after a fault."""
        changes = self._parameters.changes(self._edits.parameters())
        on_cpu, *on_gpu = self._random.draws()
        return changes._replace(draws=on_cpu, gpu_draws=on_gpu[0] if on_gpu else (None, None))

    def phase(self, error: BaseException | None) -> Phase:
        """The part of a step that was broken off, if any."""
        if self._counts["unfinished_backward"]:
            return "backward"
        return "forward" if steps.FORWARD_CODE in codes_in(error) | self._interrupts.stopped_in else None

    def rewind_random_state(self) -> None:
        """Ranks that stopped at different points have drawn different amounts; dropout needs them alike."""
        self._random.rewind()

    @contextmanager
    def backward(self) -> Iterator[None]:
        if in_trial():
            yield
            return
        self._counts["unfinished_backward"] += 1
        if not self._passes:  # The search comes after the pass, which this rank alone may never finish.
            self._parameters.watch(self._edits.parameters())
        yield
        self._counts["unfinished_backward"] -= 1
        self._counts["backward"] += 1
        self._after_backward()

    @atomic
    def _after_backward(self) -> None:
        if in_backward() or steps.is_tracing():
            return
        self._by_hand.count()
        self._passes += 1
        by_hand = None
        # A search takes milliseconds, so it is made at passes 1, 2, 4, 8 and so on, until there is a step.
        if self._passes == 1 or (self._passes.bit_count() == 1 and not self._counts["step"]):
            by_hand, others = search()
            self._parameters.watch(others, without=by_hand)
        self._by_hand.mark(by_hand)
        self._edits.mark()

    @atomic
    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if in_trial():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not self._counts["unfinished_step"]:
            self._wait_for_the_others()
            if callable(closure) and "closure" in kwargs:
                kwargs = {**kwargs, "closure": self._outside_the_step(closure, optimizer)}
            elif callable(closure):
                args = (args[0], self._outside_the_step(closure, optimizer), *args[2:])
        self._counts["step_in_backward"] += in_backward()
        self._set_step_depth(self._counts["unfinished_step"] + 1)
        return args, kwargs

    @atomic
    def after_step(self, *_: Any) -> None:
        if in_trial():
            return
        self._set_step_depth(self._counts["unfinished_step"] - 1)
        if not self._counts["unfinished_step"]:  # One optimizer may wrap another.
            self._counts["step"] += 1
            if not in_backward():  # There each parameter has an optimizer of its own.
                self._by_hand.after_step()
                self._parameters.mark()
            self._random = RandomMark()

    # A call that was broken off halfway could be counted neither as made nor as not made.
    @atomic
    def zero_grad(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self._counts["zero_grad"] += not in_trial()
        return result

    @atomic
    def step_scheduler(self, call: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_made = getattr(scheduler, "last_epoch", 0) >= 0  # Its constructor steps too, from epoch -1.
        result = call(scheduler, *args, **kwargs)
        self._counts["schedule"] += is_made and not in_trial()
        return result

    def add_param_group(
        self, call: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        call(optimizer, *args, **kwargs)
        if not in_trial():
            self._edits.watch(optimizer)

    def swap_tensors(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """`model.to(dtype)` swaps DTensors, and torch refuses to swap a tensor that has a weak reference."""
        self._by_hand.mark([])
        self._parameters.mark([])
        self._passes = 0
        call(*args, **kwargs)

    @atomic
    def _wait_for_the_others(self) -> None:
        if threading.current_thread() is threading.main_thread():
            if self._operations.communicated or not self._interrupts.in_closure:
                self._interrupts.check()
            if self._operations.communicated and not (self._link.is_forked or is_alone()):
                self._operations.meetings.report()  # Those who wait for this rank may be free already.
                self._link.send(Gate())
                if not self._answers.get().may_step:
                    raise self._interrupts.stop()
                self._operations.communicated = False

    @atomic
    def _set_step_depth(self, depth: int) -> None:
        self._counts["unfinished_step"], self._interrupts.in_optimizer_step = depth, depth > 0

    def _outside_the_step(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        """An optimizer calls its closure before it applies anything, so the step begins after that call."""
        # That is known of torch's own. Another, such as SAM, may have moved the parameters first.
        is_known = type(optimizer).__module__.startswith("torch.optim.")
        marks = [] if is_known else [Mark.of(each) for each in parameters_of([optimizer])]
        calls = itertools.count()

        @functools.wraps(closure)
        def call(*args: Any, **kwargs: Any) -> Any:
            if next(calls):
                return closure(*args, **kwargs)
            depth = self._counts["unfinished_step"]
            try:
                self._interrupts.in_closure = True
                self._set_step_depth(0)
                loss = closure(*args, **kwargs)
                self._wait_for_the_others()
                self._set_step_depth(depth)
            except BaseException:
                self._set_step_depth(depth)  # It stays so if a further interrupt breaks off the comparison.
                self._set_step_depth(depth if any_changed(marks) else 0)
                raise
            finally:
                self._interrupts.in_closure = False
            return loss

        return call
