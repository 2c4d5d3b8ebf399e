"""Runs a module with noise in place of its split layers, to see what it does between them."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parakit.sharding import randomness
from parakit.sharding.tensor_parallel.linear import SplitLinear
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.compat.fsdp import unobserved
from parakit.tensors.nested import apply_to_tensors

Settings = dict[tuple[nn.Module, str], int]
RUNNING: ContextVar[Trial | None] = ContextVar("trial", default=None)

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)


@dataclass
class Record:
    """What each layer was given in one run, and what the module returned or kept."""

    calls: list[tuple[SplitLinear, Tensor]] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    is_random: bool = False  # Whether random numbers were drawn within a pair; without pairs, at all.


class Trial:
    """One call of a module, to be run over again. It leaves no trace, and its layers do not communicate.

    `pairs` lists, for each Rowwise layer, the Colwise layers that were called since the one before.
    """

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], layers: Sequence[SplitLinear], inputs: Any
    ) -> None:
        self._module, self._forward, self._layers, self._inputs = module, forward, layers, inputs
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

    def is_telling(self, has_heads: bool) -> bool:
        """False for no rows, or for sequences of one token, on which wrong attention looks right."""
        inputs = [x for _, x in self.whole.calls]
        return all(x.numel() and not (has_heads and x.ndim > 2 and x.shape[1] == 1) for x in inputs)

    def agrees(self, settings: Settings) -> bool:
        """Whether the module does with this rank's share of the activations what it does with all of them."""
        try:
            split = self._run(settings)
        except Exception:  # The module's own code cannot work on a share.
            return False
        if [layer for layer, _ in split.calls] != [layer for layer, _ in self.whole.calls]:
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
        return twin.agrees(settings) or not is_comparable  # Every rank runs it, since it may communicate.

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
        record, side_start = Record(), list[Tensor]()

        def stand_in(layer: SplitLinear, x: Tensor) -> Tensor:
            if len(record.calls) == len(self._noise):
                self._noise.append(_noise(x, layer.outputs, seed=len(self._noise)))
            y = self._noise[len(record.calls)].clone()
            record.calls.append((layer, local_tensor(x).clone()))
            if layer not in self._paired:
                return y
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

        with self._sandbox(stand_in, settings, training=self._is_training or stream is not None):
            with _CloningTensors():
                args, kwargs = copy.deepcopy(self._inputs)
            start, before = randomness.get_states(), set(_tensors_in(self._attributes()))
            with _WithoutDropout() if self._is_training else nullcontext():
                returned = self._forward(*args, **kwargs)
            record.is_random |= not self._paired and not randomness.are_equal(start, randomness.get_states())
            # An auxiliary loss may also leave through an attribute, a buffer or a list that was passed in.
            kept = [tensor for tensor in _tensors_in(self._attributes()) if tensor not in before]
            aside = map(local_tensor, [*kept, *self._module.buffers(), *_tensors_in((args, kwargs))])
            record.results += map(local_tensor, _tensors_in(returned))
            record.results += (tensor for tensor in aside if tensor.layout == torch.strided)
        return record

    def _attributes(self) -> list[Any]:
        return [value for module in self._module.modules() for value in _stores(module).values()]

    @contextmanager
    def _sandbox(
        self, stand_in: Callable[[SplitLinear, Tensor], Tensor], settings: Settings, training: bool
    ) -> Iterator[None]:
        saved = {m: (dict(vars(m)), dict(m.named_buffers(recurse=False))) for m in self._module.modules()}
        with torch.no_grad(), unobserved():
            states, running = randomness.get_states(), RUNNING.set(self)
            try:
                for module, (_, buffers) in saved.items():
                    module.training = training
                    vars(module).update(apply_to_tensors(lambda _: None, _stores(module)))  # Copies of lists.
                    for name, buffer in buffers.items():
                        setattr(module, name, buffer.clone())
                for (module, name), value in settings.items():
                    setattr(module, name, value)
                for layer in self._layers:
                    layer.stand_in = stand_in
                yield
            finally:
                for layer in self._layers:
                    layer.stand_in = None
                for module, (attributes, buffers) in saved.items():
                    for name in vars(module).keys() - attributes.keys():
                        del vars(module)[name]
                    vars(module).update(attributes)
                    for name, buffer in buffers.items():
                        setattr(module, name, buffer)
                self._main_stream = None
                randomness.set_states(states)
                RUNNING.reset(running)


class _CloningTensors(TorchFunctionMode):
    """Lets deepcopy take tensors from the middle of a graph, such as those in a key-value cache."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


class _WithoutDropout(TorchFunctionMode):
    """A mask on a share is no part of the mask on the whole, so the two could not be compared."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func is F.scaled_dot_product_attention and len(args) < 5:
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


def _stores(module: nn.Module) -> dict[str, Any]:
    """The attributes in which a module's own code may keep tensors."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, Tensor | list | tuple | dict | deque) and name not in _MODULE_ATTRIBUTES
    }


def _tensors_in(nested: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    apply_to_tensors(tensors.append, nested)
    return tensors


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
