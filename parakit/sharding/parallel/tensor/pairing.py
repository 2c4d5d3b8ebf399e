"""Keeps the activations between Colwise and Rowwise layers split, where that gives the same result."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from parakit.errors import ShardingError
from parakit.planning.dry_run import fold_name
from parakit.sharding.parallel.collectives import Axis
from parakit.sharding.parallel.tensor.blocks import KEY_HEADS, QUERY_HEADS, likely_parts
from parakit.sharding.parallel.tensor.linear import SplitLinear
from parakit.sharding.parallel.tensor.pair import Pair
from parakit.sharding.parallel.tensor.tracing import Strays, any_survive
from parakit.sharding.parallel.tensor.trial import RUNNING, Settings, Trial, assign
from parakit.sharding.parallel.tensor.watching import Flags, Watch, flags_of
from parakit.sharding.plan.layers import is_linear
from parakit.sharding.plan.styles import Colwise
from parakit.tensors import recovery
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.groups import default_device

_NEEDS_ALL = "what it does between its Colwise and Rowwise layers needs all of their features"
_ADVICE = (
    "To keep them split, take the number of heads from the tensor, as in view(batch, length, -1, head_dim), "
    "and give a fused layer its `parts`. "
)


class Pairing:
    """Wraps the forward of one block.

    Whether the block's own code can work on a share of the activations, such as some of the heads, shows
    only when it runs. So its first call is tried both ways. Until that succeeds, its layers pass whole
    activations, which is always right. `voters` are the ranks that communicate while the block runs,
    and `share_input` says whether they all have the same arguments.
    """

    def __init__(
        self, name: str, module: nn.Module, layers: list[SplitLinear], voters: Axis, share_input: bool
    ) -> None:
        self._label = repr(fold_name(name)) if name else "The model"
        self._module, self._layers, self._share_input = module, layers, share_input
        self._axis, self._voters = layers[0].axis, voters
        self._pairs: list[Pair] = []
        self._settings: Settings = {}
        self._replaced: Settings = {}
        self._tried: set[Flags] = set()
        self._strays: Strays = []
        self._watch: Watch | None = None
        self._is_settled = False
        self._warned: set[str] = set()
        # Whether any rank wants whole activations. It is known while the whole model is being called.
        self.any_wants_whole: bool | None = None
        recovery.register(self)

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        problem = self._prepare(forward, (args, kwargs))
        was_open = any(pair.is_open for pair in self._pairs)
        try:
            for pair in self._pairs:
                pair.is_open = True
                if not was_open:
                    pair.forget()
            result = forward(*args, **kwargs)
            if any(pair.is_unfinished for pair in self._pairs):
                raise ShardingError(
                    f"{self._label} has returned between its Colwise and Rowwise layers, which it did not "
                    "on trial, so it had only this rank's share of the activations. Use Colwise(axis, "
                    "gather=True)."
                )
        finally:
            for pair in self._pairs:
                pair.is_open = was_open
                pair.abandon()
        if problem is not None:  # Only now is it certain that the input was not at fault.
            self._is_settled = True
            self._warn(problem, _ADVICE)
        if self._strays:
            self._check_strays()
        return result

    def wants_whole(self) -> bool:
        """Whether this rank has a hook or a change that the trial has not covered."""
        return self._watch is not None and self._watch.finding() is not None

    def reset_after_fault(self) -> None:
        """Starts over, since the fault may have come when only some of the ranks had settled."""
        assign(self._replaced)
        for layer in self._layers:
            layer.pair = layer.parts = None
        self._pairs, self._settings, self._replaced, self._watch = [], {}, {}, None
        self._is_settled = False

    @torch.compiler.disable
    def _prepare(self, forward: Callable[..., Any], inputs: Any) -> str | None:
        """Decides whether this call keeps its activations split. Returns why no call can, if that is new."""
        if RUNNING.get() is not None or (self._is_settled and in_backward()):  # Recomputed as it first ran.
            return None
        problem, flags = None, flags_of(inputs, only_bools=not self._share_input)
        is_new = not self._is_settled or (bool(self._pairs) and flags not in self._tried)
        if not self._is_settled:
            problem, self._tried = self._settle(forward, inputs), {flags}
        elif is_new:
            self._try_again(forward, inputs)
            self._tried.add(flags)
        if self._watch is not None:
            finding = self._watch.finding()
            if is_new and self.any_wants_whole is not None:  # The trial has only now shown what to watch.
                self.any_wants_whole = any(self._votes(finding is not None)[0])
            self._suspend(finding is not None or bool(self.any_wants_whole))
            if finding is not None:
                self._warn(finding)
        return problem

    def _suspend(self, is_suspended: bool) -> None:
        if any(pair.is_suspended != is_suspended for pair in self._pairs):
            assign(self._replaced if is_suspended else self._settings)
            for pair in self._pairs:
                pair.is_suspended = is_suspended

    @torch.compiler.disable
    def _check_strays(self) -> None:
        """After the real call, which may have overwritten them."""
        strays, self._strays = self._strays, []
        if any_survive(strays):
            raise ShardingError(
                f"{self._label} stores activations in a global or in an object of your own, and that now "
                "holds made-up ones too, from the trial of its split layers. Keep them in an attribute of "
                "the module, or return them, or use Colwise(axis, gather=True), which needs no trial."
            )

    def _settle(self, forward: Callable[..., Any], inputs: Any) -> str | None:
        """Pairs the layers if it can. Returns why it never can, or None if it is too soon to say."""
        trial, failure = None, "it failed on another rank"
        try:
            trial = Trial(self._module, forward, self._layers, inputs, self._strays)
        except Exception as error:  # If the input is at fault, the real call raises this again.
            failure = f"{type(error).__name__}: {error}"
        votes = self._votes(trial is not None, trial is not None and trial.is_telling())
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

    def _try_again(self, forward: Callable[..., Any], inputs: Any) -> None:
        """Other flags, such as return_hidden=True, may take a branch that needs whole activations."""
        settings, trial = self._settings, None
        self._suspend(True)
        with suppress(Exception):  # Such as a cache that holds this rank's heads alone.
            trial = Trial(self._module, forward, self._layers, inputs, self._strays)
        self._suspend(False)
        if not all(self._votes(trial is not None)[0]) or trial is None:
            return
        paired = {layer for row, columns in trial.pairs.items() for layer in (row, *columns)}
        is_alike = paired == {layer for layer, _ in trial.whole.calls if layer.pair is not None} and all(
            layer.pair is not None and layer.pair.first is columns[0]
            for row, columns in trial.pairs.items()
            for layer in (row, *columns)
        )
        if not all(
            map(all, self._votes(is_alike, trial.agrees(settings), trial.agrees_in_training(settings)))
        ):
            self.reset_after_fault()
            self._is_settled = True
            self._warn(_NEEDS_ALL, _ADVICE)
        elif self._watch is not None:
            self._watch.between.update(trial.between)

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
        self._settings, self._replaced = settings, {key: getattr(*key) for key in settings}
        self._watch = Watch(self._module, trial.between)
        assign(settings)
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

    def _warn(self, problem: str, advice: str = "") -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(
                f"{self._label} passes whole activations between its split layers, because {problem}. The "
                f"results are right, but it communicates more. {advice}To accept this, use Colwise(axis, "
                "gather=True).",
                stacklevel=2,
            )
