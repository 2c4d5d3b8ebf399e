"""Runs a module with noise in place of its split layers, to see what it does between them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.tensor.blocks import mentions_heads
from parakit.sharding.parallel.tensor.linear import SplitLinear
from parakit.sharding.parallel.tensor.sandbox import as_in_training, copy_inputs, kept_tensors, sandbox
from parakit.sharding.parallel.tensor.tracing import Strays, Tracer
from parakit.tensors.compat.autograd import is_reentrant_checkpoint
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.nested import tensors_in

Settings = dict[tuple[nn.Module, str], int]
RUNNING: ContextVar[Trial | None] = ContextVar("trial", default=None)


@dataclass
class Record:
    """What each layer was given in one run, and what the module returned or kept."""

    calls: list[tuple[SplitLinear, Tensor]] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    is_random: bool = False  # Whether random numbers were drawn within a pair; without pairs, at all.
    needs_all: bool = False  # Whether a share went where only the whole will do, whatever the values.


class Trial:
    """One call of a module, to be run over again. It leaves no trace, and its layers do not communicate.

    `pairs` lists, for each Rowwise layer, the Colwise layers that were called since the one before.
    `between` holds the modules that take or return split activations. `strays` gets a weak reference to
    each tensor made from noise, since the module may keep one where it cannot be taken back.
    """

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        layers: Sequence[SplitLinear],
        inputs: Any,
        strays: Strays,
    ) -> None:
        self._module, self._forward, self._layers, self._inputs = module, forward, layers, inputs
        self._strays, self._has_heads = strays, any(map(mentions_heads, module.modules()))
        self.between: dict[nn.Module, None] = {}
        self._noise: list[Tensor] = []
        self._paired: set[SplitLinear] = set()
        self._main_stream: list[Tensor] | None = None
        self._is_training = False
        self.whole = self._run({})
        self.pairs: dict[SplitLinear, list[SplitLinear]] = {}
        waiting: list[SplitLinear] = []
        for layer, _ in self.whole.calls:
            if layer.is_colwise:
                waiting.append(layer)
            elif waiting:
                self.pairs.setdefault(layer, waiting)
                waiting = []
        self._paired = {layer for row, columns in self.pairs.items() for layer in (row, *columns)}

    @property
    def is_within_pair(self) -> bool:
        """Whether the activations are split at this moment."""
        return self._main_stream is not None

    def is_telling(self) -> bool:
        """False for no rows, or for sequences of one token, on which wrong attention looks right."""
        inputs = [x for _, x in self.whole.calls]
        return all(x.numel() and not (self._has_heads and x.ndim > 2 and x.shape[1] == 1) for x in inputs)

    def agrees(self, settings: Settings) -> bool:
        """Whether the module does with this rank's share of the activations what it does with all of them."""
        # A Colwise layer that runs twice in a pair, or in two pairs, would lose track of its first result.
        columns = [column for columns in self.pairs.values() for column in columns]
        return self._matches(self._attempt(settings)) and len(set(columns)) == len(columns)

    def _attempt(self, settings: Settings) -> Record | None:
        try:
            return self._run(settings)
        except Exception:  # The module's own code cannot work on a share.
            return None

    def _matches(self, split: Record | None) -> bool:
        if split is None:
            return False
        if split.needs_all or [layer for layer, _ in split.calls] != [layer for layer, _ in self.whole.calls]:
            return False
        for (layer, found), (_, whole) in zip(split.calls, self.whole.calls, strict=True):
            if layer in self._paired and not layer.is_colwise:
                whole = layer.share_of(whole)
                if layer.own_rows:
                    whole = whole.flatten(0, -2) if whole.ndim > 1 else whole[None]
                    found = found[: len(whole)] if found.shape[:-1] == (2 * len(whole) + 1,) else found[None]
            if not _is_close(found, whole):
                return False
        return _all_close(split.results, self.whole.results)

    def agrees_in_training(self, settings: Settings) -> bool:
        """The same for the branches that training takes, without dropout. Other noise cannot be compared."""
        twin = copy.copy(self)
        twin._noise, twin._paired, twin._is_training = [], set(), True
        try:
            twin.whole = twin._run({})
            is_comparable = not twin.whole.is_random
        except Exception:  # Such as a batch too small for BatchNorm.
            is_comparable = False
        twin._paired = self._paired
        # Every rank runs it, since it may communicate.
        split = twin._attempt(settings)
        return twin._matches(split) if is_comparable else split is None or not split.needs_all

    def randomness(self, settings: Settings) -> tuple[bool, bool]:
        """Whether training draws random numbers within a pair, and whether those reach shared activations."""
        try:
            first = self._run(settings, stream=1)
            second = self._run(settings, stream=2) if first.is_random else first
        except Exception:  # Such as a batch too small for BatchNorm, in a model that is only evaluated.
            return True, True
        shared = [
            [x for layer, x in record.calls if layer.is_colwise or layer not in self._paired] + record.results
            for record in (first, second)
        ]
        return first.is_random, not _all_close(*shared)

    def _run(self, settings: Settings, stream: int | None = None) -> Record:
        record, tracer, side_start = Record(), Tracer(self._strays), list[Tensor]()
        opened: list[SplitLinear] = []

        def stand_in(layer: SplitLinear, x: Tensor) -> Tensor:
            takes_share = layer in self._paired and not layer.is_colwise
            with tracer.paused():
                record.needs_all |= _is_cut_off(x) if takes_share else tracer.is_split(x)
                y = output_for(layer, local_tensor(x).detach().clone(), x)
                # As a layer's output would be: in the graph, and no leaf.
                y = y.requires_grad_(torch.is_grad_enabled()).clone()
            return tracer.start_from(y, is_split=layer in self._paired and layer.is_colwise)

        def output_for(layer: SplitLinear, seen: Tensor, x: Tensor) -> Tensor:
            if len(record.calls) == len(self._noise):
                self._noise.append(_noise(x, layer.outputs, seed=len(self._noise)))
            y = self._noise[len(record.calls)].detach()
            record.calls.append((layer, seen))
            if layer not in self._paired:
                return y
            if layer.is_colwise:
                opened.append(layer)
            else:
                record.needs_all |= opened != self.pairs[layer]
                opened.clear()
            if layer.is_colwise and self._main_stream is None:
                self._main_stream = randomness.branch_off(stream or 0)
                side_start[:] = randomness.get_states()
            elif not layer.is_colwise and self._main_stream is not None:
                record.is_random |= not randomness.are_equal(side_start, randomness.get_states())
                randomness.rejoin(self._main_stream)
                self._main_stream = None
            if layer.is_colwise and layer.own_rows:  # The rows of other ranks come along.
                y = y.reshape(-1, layer.outputs)
                y = torch.cat([y, 1 - 2 * y, y.new_ones(1, layer.outputs)])
            return layer.share_of(y) if layer.is_colwise else y

        with self._standing_in(stand_in, settings, training=self._is_training or stream is not None):
            args, kwargs = copy_inputs(self._inputs)
            start = randomness.get_states()
            with as_in_training() if self._is_training else nullcontext(), tracer:
                returned = self._forward(*args, **kwargs)
            record.is_random |= not self._paired and not randomness.are_equal(start, randomness.get_states())
            # An auxiliary loss may also leave through an attribute, a buffer or a list that was passed in.
            results = [*tensors_in((returned, args, kwargs)), *kept_tensors(self._module)]
            record.results += (local_tensor(x).detach().clone() for x in results if x.layout == torch.strided)
            record.needs_all |= tracer.needs_all or self.is_within_pair or any(map(tracer.is_split, results))
            # A key-value cache that was passed in is meant to hold this rank's heads alone.
            record.needs_all = record.needs_all or tracer.split_survivors(
                lambda tensor: self._has_heads and tensor.ndim > 2
            )
            del args, kwargs, returned, results
        record.needs_all = record.needs_all or tracer.split_survivors(lambda _: False)
        return record

    @contextmanager
    def _standing_in(
        self, stand_in: Callable[[SplitLinear, Tensor], Tensor], settings: Settings, training: bool
    ) -> Iterator[None]:
        with (
            sandbox(self._module, training),
            register_module_forward_pre_hook(self._note_call),
            register_module_forward_hook(self._note_call),
        ):
            running = RUNNING.set(self)
            try:
                assign(settings)
                for layer in self._layers:
                    layer.stand_in = stand_in
                yield
            finally:
                for layer in self._layers:
                    layer.stand_in = None
                self._main_stream = None
                RUNNING.reset(running)

    def _note_call(self, module: nn.Module, *_: object) -> None:
        if self.is_within_pair:
            self.between[module] = None


def assign(settings: Settings) -> None:
    """Sets these attributes."""
    for (module, name), value in settings.items():
        setattr(module, name, value)


def _is_cut_off(share: Tensor) -> bool:
    """Whether the graph fails to lead back to the Colwise layers, which is how shared values are found."""
    return torch.is_grad_enabled() and (not share.requires_grad or is_reentrant_checkpoint(share.grad_fn))


def _noise(x: Tensor, width: int, seed: int) -> Tensor:
    """Its size and mean vary across the columns, so that a statistic of a share is not that of the whole."""
    generator = torch.Generator(x.device).manual_seed(seed)
    ramp = torch.linspace(0.5, 1.5, width, device=x.device)
    values = torch.randn(*x.shape[:-1], width, generator=generator, device=x.device) * ramp + (ramp - 1)
    is_autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return values.to(torch.get_autocast_dtype(x.device.type) if is_autocast else x.dtype)


def _all_close(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(_is_close, first, second))


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not expected.is_floating_point():
        return found.shape == expected.shape and torch.equal(found, expected)
    tolerance = max(1e-5, 2 * torch.finfo(expected.dtype).eps)
    found, expected = (x.float().nan_to_num(0, 0, 0) for x in (found, expected))
    return bool((found - expected).norm() <= tolerance * expected.norm())
