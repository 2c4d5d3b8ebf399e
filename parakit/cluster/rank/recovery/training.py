"""Watches how far training gets in a cell, so that the ranks can be compared after a fault."""

from __future__ import annotations

import functools
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from parakit.cluster.protocol.messages import Changes, Gate, GateAnswer, Phase
from parakit.cluster.rank.collectives.operations import Operations
from parakit.cluster.rank.frames import causes
from parakit.cluster.rank.interrupts import Interrupts, atomic
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.recovery.samples import digest
from parakit.cluster.rank.recovery.updates import GradientEdits, HandUpdates, ParameterEdits, search
from parakit.tensors.compat import steps
from parakit.tensors.compat.autograd import in_backward


class Training:
    """Counts backward passes and steps, and holds each optimizer step until all ranks are ready for it."""

    def __init__(self, link: Link, interrupts: Interrupts, operations: Operations) -> None:
        self._link, self._interrupts, self._operations = link, interrupts, operations
        self._answers = link.inbox(GateAnswer)
        self._counts: Counter[str] = Counter()
        self._by_hand, self._edits = HandUpdates(self._counts), GradientEdits()
        self._parameters, self._passes = ParameterEdits(), 0
        self._mark_random_state()
        self._let_go_before_swaps()
        steps.around_backward(self._backward)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            self._count_calls(owner, "zero_grad", "zero_grad", lambda _: True)
        for owner in vars(lr_scheduler).values():
            if (
                isinstance(owner, type)
                and issubclass(owner, lr_scheduler.LRScheduler)
                and "step" in vars(owner)
            ):
                # A scheduler's constructor steps too, from epoch -1.
                self._count_calls(owner, "step", "schedule", lambda each: getattr(each, "last_epoch", 0) >= 0)

    def begin(self, *, runs_code: bool) -> None:
        self._counts.clear()
        self._passes = 0
        self._by_hand.mark()
        self._parameters.mark()
        self._edits.mark()
        if runs_code:
            self._mark_random_state()

    def progress(self) -> dict[str, int]:
        self._by_hand.count()
        return dict(self._counts) | self._edits.counts()

    def changes(self) -> Changes:
        """What has changed since the last optimizer step. It takes a while, so it is asked after a fault."""
        draws = (torch.initial_seed(), digest(self._random_state)), digest(torch.get_rng_state())
        return self._parameters.changes(self._edits.parameters())._replace(draws=draws)

    def phase(self, error: BaseException | None) -> Phase:
        """The part of a step that was broken off, if any."""
        if self._counts["unfinished_backward"]:
            return "backward"
        tracebacks = [traceback.walk_tb(each.__traceback__) for each in causes(error)]
        codes = {frame.f_code for frames in tracebacks for frame, _ in frames}
        return "forward" if steps.FORWARD_CODE in codes | self._interrupts.stopped_in else None

    def rewind_random_state(self) -> None:
        """Ranks that stopped at different points have drawn different amounts; dropout needs them alike."""
        if torch.initial_seed() == self._seed:
            torch.set_rng_state(self._random_state)
        else:
            torch.default_generator.manual_seed(torch.initial_seed())

    def _mark_random_state(self) -> None:
        self._seed, self._random_state = torch.initial_seed(), torch.get_rng_state()

    @contextmanager
    def _backward(self) -> Iterator[None]:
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
    def _before_step(self, *_: Any) -> None:
        if not self._counts["unfinished_step"] and threading.current_thread() is threading.main_thread():
            self._interrupts.check()
            if self._operations.communicated and not self._link.is_forked:
                self._link.send(Gate())
                if not self._answers.get().may_step:
                    raise self._interrupts.stop()
                self._operations.communicated = False
        self._counts["step_in_backward"] += in_backward()
        self._counts["unfinished_step"] += 1
        self._interrupts.in_optimizer_step = True

    @atomic
    def _after_step(self, *_: Any) -> None:
        self._counts["unfinished_step"] -= 1
        if not self._counts["unfinished_step"]:  # One optimizer may wrap another.
            self._counts["step"] += 1
            if not in_backward():  # There each parameter has an optimizer of its own.
                self._by_hand.after_step()
                self._parameters.mark()
            self._interrupts.in_optimizer_step = False
            self._mark_random_state()

    def _count_calls(self, owner: type, method: str, name: str, counts: Callable[[Any], bool]) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        @atomic  # A call that was broken off halfway could be counted neither as made nor as not made.
        def counted(subject: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(subject, *args, **kwargs)
            amount, result = counts(subject), original(subject, *args, **kwargs)
            self._counts[name] += amount
            return result

        setattr(owner, method, counted)

    def _let_go_before_swaps(self) -> None:
        """`model.to(dtype)` swaps DTensors, and torch refuses to swap a tensor that has a weak reference."""
        swap = torch.utils.swap_tensors

        @functools.wraps(swap)
        def swap_unwatched(*args: Any, **kwargs: Any) -> None:
            self._by_hand.mark([])
            self._parameters.mark([])
            self._passes = 0
            swap(*args, **kwargs)

        torch.utils.swap_tensors = swap_unwatched
