"""Finds the ends of training steps, where a running cell can be paused."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from parakit.cluster.protocol.debugging import AtStepEnd, PauseVerdict, PauseWanted, StepsSoFar
from parakit.cluster.rank.interrupts import atomic
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.solitude import is_alone
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.trials import in_trial


class EndOfLoop(BaseException):
    """Ends a paused cell, on all ranks at the same step."""


class Pauses:
    """A step begins when an optimizer steps that has already stepped in the current one.

    It ends when the same optimizers and schedulers have stepped as in the step before. A state that is saved
    there has them all at the same step, and the next batch not yet drawn.
    """

    def __init__(self, link: Link, report_calls: Callable[[], None], park: Callable[[int], bool]) -> None:
        """`park` returns once the user wants to go on, or with False, to end the cell."""
        self._link, self._park, self._verdicts = link, park, link.inbox(PauseVerdict)
        self._report_calls = report_calls
        self.is_parked = self._wanted = False
        self.begin_cell(pausable=False)
        link.on(PauseWanted, self._on_wanted)

    def begin_cell(self, *, pausable: bool) -> None:
        if not self.is_parked:
            self._pausable, self._step = pausable, 1
            self._stepped: list[weakref.ref[Any]] = []
            self._stepped_before: list[weakref.ref[Any]] = []

    def forget_request(self) -> None:
        self._wanted = False

    @atomic
    def after_step_of(self, stepper: Any) -> None:
        """Called when an optimizer or a scheduler has stepped."""
        if not self._pausable or self.is_parked or threading.current_thread() is not threading.main_thread():
            return
        if in_backward() or in_trial() or is_alone():
            return
        known = weakref.ref(stepper)
        if isinstance(stepper, torch.optim.Optimizer):
            if known in self._stepped:
                self._step, self._stepped_before, self._stepped = self._step + 1, self._stepped, []
        elif not self._stepped:  # A scheduler steps when it is made, too.
            return
        self._stepped.append(known)
        if self._wanted and self._stepped == self._stepped_before and not self._link.is_forked:
            self._report_calls()
            self._link.send(AtStepEnd(self._step))
            if self._verdicts.get().pause:
                self._pause()

    def _pause(self) -> None:
        self.is_parked = True
        go_on = self._park(self._step)
        self.is_parked = False
        if not go_on:
            # These gradients have been applied, and the loop will not reach its own zero_grad().
            for stepper in (each() for each in self._stepped):
                if isinstance(stepper, torch.optim.Optimizer):
                    stepper.zero_grad()
            raise EndOfLoop

    def _on_wanted(self, message: PauseWanted) -> None:
        self._wanted = message.wanted
        if message.wanted:
            self._link.send(StepsSoFar(self._step))
