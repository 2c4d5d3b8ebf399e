"""Runs one step of a model, and keeps every output and gradient on the CPU."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parakit.sharding.checks import randomness
from parakit.sharding.checks.report import Kind
from parakit.sharding.parallel.activations.edges import whole
from parakit.sharding.parallel.expert.load import is_remote
from parakit.sharding.parallel.pipeline.runner import Runner, runner_of
from parakit.sharding.plan.patterns import parameters_by_name, plain_name
from parakit.sharding.training.step import forward_backward
from parakit.tensors.compat.pipelines import suspended
from parakit.tensors.describe import is_distributed, layout_of
from parakit.tensors.dtensor import full_tensor
from parakit.tensors.groups import current_rank, default_device
from parakit.tensors.nested import apply_to_tensors, tensors_in

LossFunction = Callable[[Any, Any], Any] | None


class Call(NamedTuple):
    module: str
    number: int


class Key(NamedTuple):
    """Names a tensor of a step alike in the plain and the sharded model."""

    kind: Kind
    name: str = ""  # Of a module or a parameter.
    number: int = 0  # Which call of the module.
    place: int = 0  # Which of its outputs or inputs.

    @property
    def call(self) -> Call:
        return Call(self.name, self.number)


LOSS = Key("loss")


@dataclass
class Trace:
    values: dict[Key, Tensor] = field(default_factory=dict)  # Outputs are in the order of their return.
    callers: dict[Call, Call | None] = field(default_factory=dict)  # In the order of their start.
    readers: list[list[Key]] = field(default_factory=list)  # For each input, the calls that took it.
    drawing: list[str] = field(default_factory=list)  # The modules whose own code drew random numbers.

    def outer_calls(self, call: Call) -> list[Call]:
        """The calls that enclose this one, from the nearest."""
        caller = self.callers.get(call)
        return [] if caller is None else [caller, *self.outer_calls(caller)]

    def coarsest_dtype(self) -> torch.dtype:
        dtypes = {value.dtype for key, value in self.values.items() if key.kind in ("output", "loss")}
        return max((d for d in dtypes if d.is_floating_point), key=lambda dtype: torch.finfo(dtype).eps)


def trace_step(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    named: nn.Module | None = None,
    seed: int = 0,
    watch: bool = False,
    plain: Trace | None = None,
    scale: float = 1.0,
) -> Trace:
    """A step on all rows at once. Names are those within `named`, if the model is a wrapper around that.

    `watch` fills `drawing`. A pipeline numbers its calls after those of the `plain` model. All gradients
    are multiplied by `scale`.
    """
    named = model if named is None else named
    modules = {plain_name(name): module for name, module in named.named_modules()}
    runner = runner_of(named)
    recorder = _StageRecorder(runner, modules, plain) if runner and plain else _Recorder(watch)
    with ExitStack() as stack:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule) and not is_remote(module):
                start = partial(recorder.start, name)
                stack.enter_context(module.register_forward_pre_hook(start, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(recorder.finish))
        results = step_results(model, batch, loss_fn, named, seed=seed, microbatches=1, scale=scale)
    recorder.trace.values.update(results)
    return recorder.trace


def step_results(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    named: nn.Module,
    *,
    seed: int = 0,
    microbatches: int | None = None,
    scale: float = 1.0,
) -> dict[Key, Tensor]:
    """The loss and the gradients of a step."""
    batch = apply_to_tensors(lambda tensor: tensor.detach().to(default_device(), copy=True), batch)
    scaler: Any = None if scale == 1 else SimpleNamespace(scale=lambda loss: loss * scale)
    # A compiled graph has no place for hooks.
    with randomness.seeded(seed), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        loss = forward_backward(model, batch, loss_fn, microbatches=microbatches, grad_scaler=scaler)
    return {LOSS: whole_value(loss), **parameter_values(named, "gradient")}


def parameter_values(model: nn.Module, kind: Kind) -> dict[Key, Tensor]:
    """The parameters or their gradients, under every name. Tied ones are one tensor."""
    wholes: dict[nn.Parameter, Tensor] = {}
    params = parameters_by_name(model)
    for param in dict.fromkeys(params.values()):
        if is_distributed(param) and current_rank() not in layout_of(param).mesh:
            continue
        if kind == "parameter":
            wholes[param] = whole_value(param, copy=False)
        elif param.grad is not None:
            wholes[param] = whole_value(param.grad, copy=False)
        elif param.requires_grad:
            wholes[param] = torch.zeros((), dtype=param.dtype, device="cpu").expand(param.shape)
    return {Key(kind, name): wholes[param] for name, param in params.items() if param in wholes}


@torch.no_grad()
def whole_value(tensor: Tensor, copy: bool = True) -> Tensor:
    """A plain, dense tensor on the CPU. It is collective if the tensor is split."""
    return full_tensor(whole(tensor.detach())).to_dense().to("cpu", copy=copy)


class _Recorder:
    def __init__(self, watch: bool) -> None:
        self.trace = Trace()
        self._watch = watch
        self._running: list[Call] = []
        self._counts: Counter[str] = Counter()
        self._inputs: dict[tuple[int, object], tuple[Tensor, list[Key]]] = {}
        self._position: object = None

    def start(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_recomputing():
            return
        self._note_draws()
        call = Call(name, self._counts[name])
        self._counts[name] += 1
        self.trace.callers[call] = self._running[-1] if self._running else None
        self._running.append(call)
        for place, tensor in enumerate(tensors_in((args, kwargs))):
            if tensor.grad_fn is None or tensor.is_nested:
                continue
            # A write in place gives a tensor another grad_fn, and so another gradient.
            if (identity := (id(tensor), tensor.grad_fn)) not in self._inputs:
                self.trace.readers.append([])
                self._inputs[identity] = (tensor, self.trace.readers[-1])
                tensor.register_hook(partial(self._keep_gradient, self.trace.readers[-1]))
            self._inputs[identity][1].append(Key("input gradient", *call, place))

    def finish(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_recomputing():
            return
        self._note_draws()
        call = self._running.pop()
        for place, tensor in enumerate(tensors_in(output)):
            if self._is_own(tensor):
                self.trace.values[Key("output", *call, place)] = whole_value(tensor)
        if not self._running:
            self._inputs.clear()

    def _is_own(self, output: Tensor) -> bool:
        return not output.is_nested

    def _is_recomputing(self) -> bool:
        return bool(self._counts) and not self._running

    def _note_draws(self) -> None:
        if not self._watch:
            return
        before, self._position = self._position, randomness.position()
        if self._running and before != self._position and self._running[-1].module not in self.trace.drawing:
            self.trace.drawing.append(self._running[-1].module)

    def _keep_gradient(self, keys: list[Key], gradient: Tensor | None) -> None:
        if gradient is not None:
            self.trace.values.update(dict.fromkeys(keys, whole_value(gradient)))


class _StageRecorder(_Recorder):
    """Every stage starts the model's forward anew, skips the calls of earlier stages, and leaves halfway."""

    def __init__(self, runner: Runner, modules: dict[str, nn.Module], plain: Trace) -> None:
        super().__init__(watch=False)
        self._runner, self._names = runner, {module: name for name, module in modules.items()}
        self._skipped = 0
        self._within: dict[Call, list[str]] = defaultdict(list)  # The modules that a plain call runs.
        for call in plain.callers:
            for outer in (call, *plain.outer_calls(call)):
                self._within[outer].append(call.module)

    def start(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (tape := self._runner.tape) is None:
            return
        if module is self._runner.model:
            self._running, self._counts, self._inputs, self._skipped = [], Counter(), {}, 0
        for skipped in (self._names[each] for each in tape.replayed_modules[self._skipped :]):
            self._counts.update(self._within[Call(skipped, self._counts[skipped])])
        self._skipped = len(tape.replayed_modules)
        with suspended(tape):
            super().start(name, module, args, kwargs)

    def finish(self, module: nn.Module, args: Any, output: Any) -> None:
        if (tape := self._runner.tape) is not None:
            with suspended(tape):
                super().finish(module, args, output)

    def _is_own(self, output: Tensor) -> bool:
        assert self._runner.tape is not None
        return super()._is_own(output) and not self._runner.tape.is_replayed(output)
