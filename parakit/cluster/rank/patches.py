"""Every change that a rank makes to torch, and to other libraries.

| When | What | Why |
|---|---|---|
| Always | `input`, `getpass`, `pdb.set_trace`, `dist.breakpoint` | Their prompts go to the notebook |
| Always | tqdm's drawing | Bars are shown live |
| Always | multiprocessing's pickler | Spawned workers get a cell's classes |
| With the guard | How c10d makes a group, and waits for a future | Collectives are checked |
| With the guard | `split_group`, the kernels of the functional `*_out` collectives | They would bypass it |
| With the guard, on a GPU | `torch.cuda.synchronize` | It ends collectives whose partners came late |
| With the guard | Backward, `zero_grad`, optimizer and scheduler steps | Ranks are compared after a fault |
| With the guard | `add_param_group`, `swap_tensors` | The same, for gradients and parameters |
| With the guard | `ThreadPoolExecutor.submit` | A failed cell's tasks are known |
| From the first `--no-wait` cell | Optimizer and scheduler steps | A cell can be paused |
| While a failure's frames are held | `Module.__call__`, `autograd.backward` | Training releases them |

Those that need private names of torch are written in `tensors/compat`.
"""

from __future__ import annotations

import builtins
import functools
import getpass
import pdb
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from parakit.cluster.rank import spawning, threads
from parakit.cluster.rank.collectives import guard
from parakit.cluster.rank.collectives.operations import Operations
from parakit.cluster.rank.debugging.debugger import Breakpoints
from parakit.cluster.rank.debugging.keyboard import Keyboard
from parakit.cluster.rank.debugging.pauses import Pauses
from parakit.cluster.rank.output.bars import redirect_bars
from parakit.cluster.rank.output.capture import Capture
from parakit.cluster.rank.recovery.training import Training
from parakit.tensors.compat import steps


def for_the_notebook(capture: Capture, keyboard: Keyboard, breakpoints: Breakpoints) -> None:
    builtins.input = keyboard.input
    getpass.getpass = keyboard.getpass  # type: ignore[assignment]
    pdb.set_trace = breakpoints.set_trace  # `breakpoint()` calls it.
    dist.breakpoint = breakpoints.on_one_rank
    redirect_bars(capture)
    ForkingPickler.reducer_override = spawning.reduce_definition  # type: ignore[method-assign, assignment]


def for_the_guard(operations: Operations, device: torch.device, world_size: int) -> None:
    guard.install(operations, device, world_size)
    _wrap(ThreadPoolExecutor, "submit", threads.submit_with_origin)

    def launch_first(synchronize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        operations.await_launches()
        synchronize(*args, **kwargs)

    if device.type == "cuda":
        _wrap(torch.cuda, "synchronize", launch_first)


def for_recovery(training: Training) -> None:
    steps.around_backward(training.backward)
    register_optimizer_step_pre_hook(torch.compiler.disable(training.before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(training.after_step))
    _wrap(Optimizer, "zero_grad", training.zero_grad)
    _wrap(torch.nn.Module, "zero_grad", training.zero_grad)
    for owner in _schedulers():
        _wrap(owner, "step", training.step_scheduler)
    _wrap(Optimizer, "add_param_group", training.add_param_group)
    _wrap(torch.utils, "swap_tensors", training.swap_tensors)


@functools.cache
def for_pauses(pauses: Pauses) -> None:
    def step_scheduler(step: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        result = step(scheduler, *args, **kwargs)
        pauses.after_step_of(scheduler)
        return result

    register_optimizer_step_post_hook(torch.compiler.disable(lambda each, *_: pauses.after_step_of(each)))
    for owner in _schedulers():
        _wrap(owner, "step", step_scheduler)


def watch_for_training(notify: Callable[[], None]) -> ExitStack:
    """Calls `notify` before each backward, and each forward that records gradients, until it is closed."""

    def watched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            notify()
        return function(*args, **kwargs)

    undo = ExitStack()
    for owner, name in ((torch.nn.Module, "__call__"), (torch.autograd, "backward")):
        undo.callback(_wrap(owner, name, watched))
    return undo


def _schedulers() -> list[type]:
    classes = {each for each in vars(lr_scheduler).values() if isinstance(each, type)}
    return [each for each in classes if issubclass(each, lr_scheduler.LRScheduler) and "step" in vars(each)]


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Has calls of a function go to `around(function, ...)`, except in a compiled graph. Returns the undo."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    def undo() -> None:
        if getattr(owner, name) is wrapped:  # Else somebody has wrapped it again, and would lose that.
            setattr(owner, name, original)

    setattr(owner, name, wrapped)
    return undo
