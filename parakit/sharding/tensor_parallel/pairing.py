"""Keeps the activations between Colwise and Rowwise layers split, where that gives the same result."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from parakit.planning.dry_run import fold_name
from parakit.sharding.collectives import Axis
from parakit.sharding.layers import is_linear
from parakit.sharding.styles import Colwise
from parakit.sharding.tensor_parallel.blocks import KEY_HEADS, QUERY_HEADS, likely_parts, mentions_heads
from parakit.sharding.tensor_parallel.linear import SplitLinear
from parakit.sharding.tensor_parallel.pair import Pair
from parakit.sharding.tensor_parallel.trial import RUNNING, Settings, Trial
from parakit.tensors import recovery
from parakit.tensors.groups import default_device

Flags = frozenset[tuple[int | str, bool]]
_NEEDS_ALL = "what it does between its Colwise and Rowwise layers needs all of their features"


class Pairing:
    """Wraps the forward of one block.

    Whether the block's own code can work on a share of the activations, such as some of the heads, shows
    only when it runs. So its first call is tried both ways. Until that succeeds, its layers pass whole
    activations, which is always right. `voters` are the ranks that communicate while the block runs.
    """

    def __init__(self, name: str, module: nn.Module, layers: list[SplitLinear], voters: Axis) -> None:
        self._name, self._module, self._layers = name, module, layers
        self._axis, self._voters = layers[0].axis, voters
        self._has_heads = any(map(mentions_heads, module.modules()))
        self._pairs: list[Pair] = []
        self._replaced: Settings = {}
        self._tried: set[Flags] = set()
        self._is_settled = self._has_warned = False
        recovery.register(self)

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._pairs and RUNNING.get() is None and _flags(args, kwargs) not in self._tried:
            self._try_again(forward, (args, kwargs))
        if self._is_settled or RUNNING.get() is not None:
            was_open = any(pair.is_open for pair in self._pairs)
            try:
                for pair in self._pairs:
                    pair.is_open = True
                return forward(*args, **kwargs)
            finally:
                for pair in self._pairs:
                    pair.is_open = was_open
                    pair.abandon()
        problem = self._settle(forward, (args, kwargs))
        if self._is_settled:
            self._tried = {_flags(args, kwargs)}
            return self(forward, *args, **kwargs)
        result = forward(*args, **kwargs)
        if problem is not None:  # Only now is it certain that the input was not at fault.
            self._is_settled = True
            self._warn(problem)
        return result

    def reset_after_fault(self) -> None:
        """Starts over, since the fault may have come when only some of the ranks had settled."""
        _assign(self._replaced)
        for layer in self._layers:
            layer.pair = layer.parts = None
        self._pairs, self._replaced, self._is_settled = [], {}, False

    @torch.compiler.disable
    def _settle(self, forward: Callable[..., Any], inputs: Any) -> str | None:
        """Pairs the layers if it can. Returns why it never can, or None if it is too soon to say."""
        trial, failure = None, "it failed on another rank"
        try:
            trial = Trial(self._module, forward, self._layers, inputs)
        except Exception as error:  # If the input is at fault, the real call raises this again.
            failure = f"{type(error).__name__}: {error}"
        votes = self._votes(trial is not None, trial is not None and trial.is_telling(self._has_heads))
        if trial is None or not all(votes[0]):
            return f"it could not be run on trial ({failure})"
        if not any(votes[1]):
            return None
        for settings in self._candidates(trial):
            if self._agree(trial, settings):
                for key in list(settings):  # Change no more attributes than it takes.
                    fewer = {other: value for other, value in settings.items() if other != key}
                    settings = fewer if self._agree(trial, fewer) else settings
                if all(self._votes(trial.agrees_in_training(settings))[0]):
                    self._adopt(trial, settings)
                    return None
        for layer in self._layers:
            layer.parts = None
        return _NEEDS_ALL

    @torch.compiler.disable
    def _try_again(self, forward: Callable[..., Any], inputs: Any) -> None:
        """Other flags, such as return_hidden=True, may take a branch that needs whole activations."""
        settings, trial = {key: getattr(*key) for key in self._replaced}, None
        try:
            _assign(self._replaced)
            with suppress(Exception):  # Such as a cache that holds this rank's heads alone.
                trial = Trial(self._module, forward, self._layers, inputs)
        finally:
            _assign(settings)
        self._tried.add(_flags(*inputs))
        if not all(self._votes(trial is not None)[0]) or trial is None:
            return
        paired = {layer for row, columns in trial.pairs.items() for layer in (row, *columns)}
        is_alike = paired == {layer for layer, _ in trial.whole.calls if layer.pair is not None}
        if not all(
            map(all, self._votes(is_alike, trial.agrees(settings), trial.agrees_in_training(settings)))
        ):
            self.reset_after_fault()
            self._is_settled = True
            self._warn(_NEEDS_ALL)

    def _candidates(self, trial: Trial) -> Iterator[Settings]:
        """Each way to cut the fused layers, with each set of attributes that may have to shrink."""
        choices: dict[SplitLinear, list[tuple[int, ...] | None]] = {}
        for row, columns in trial.pairs.items():
            for column in columns:
                given = column.style.parts if isinstance(column.style, Colwise) else None
                choices[column] = [given] if given else [*likely_parts(column.module, row.module), None]
        counts = {
            (module, name): value
            for module in self._module.modules()
            for name, value in vars(module).items()
            if type(value) is int and value % self._axis.size == 0 and not is_linear(module)
        }
        heads = {key for key in counts if QUERY_HEADS.fullmatch(key[1]) or KEY_HEADS.fullmatch(key[1])}
        for chosen in itertools.islice(itertools.product(*choices.values()), 16):
            for column, parts in zip(choices, chosen, strict=True):
                column.parts = parts
            sizes = {size for column in choices for size in (column.outputs, *(column.parts or ()))}
            wide = {key for key, value in counts.items() if value in sizes}
            for keys in dict.fromkeys(map(frozenset, (set(), heads, heads | wide))):
                yield {key: value // self._axis.size for key, value in counts.items() if key in keys}

    def _agree(self, trial: Trial, settings: Settings) -> bool:
        return all(self._votes(trial.agrees(settings))[0])

    def _adopt(self, trial: Trial, settings: Settings) -> None:
        is_random, reaches_shared = map(any, self._votes(*trial.randomness(settings)))
        for (module, name), value in settings.items():
            self._replaced[module, name] = getattr(module, name)
            setattr(module, name, value)
        for row, columns in trial.pairs.items():
            pair = Pair(
                self._axis, columns[0], lambda: any(p.requires_grad for p in self._module.parameters())
            )
            pair.is_binding = bool(settings)
            if is_random:
                pair.stream = 0 if reaches_shared and not row.own_rows else self._axis.index
            self._pairs.append(pair)
            for layer in (*columns, row):
                layer.pair = pair
        self._is_settled = True

    def _votes(self, *answers: bool) -> list[list[int]]:
        """For each question, the answers of all ranks."""
        return self._voters.stacked(
            torch.tensor(answers, dtype=torch.int32, device=default_device())
        ).T.tolist()

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{repr(fold_name(self._name)) if self._name else 'The model'} passes whole activations "
                f"between its split layers, because {problem}. The results are right, but it communicates "
                "more. To keep them split, take the number of heads from the tensor, as in view(batch, "
                "length, -1, head_dim), and give a fused layer its `parts`. To accept this, use "
                "Colwise(axis, gather=True).",
                stacklevel=2,
            )


def _flags(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flags:
    named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return frozenset((name, value) for name, value in named if isinstance(value, bool))


def _assign(settings: Settings) -> None:
    for (module, name), value in settings.items():
        setattr(module, name, value)
