"""Decides which of a rank's tensors differ from the plain model's, and where the difference starts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from parakit.sharding.checks.distance import parts_like, relative_error, share_error, take
from parakit.sharding.checks.report import Comparison, Kind, Verdict
from parakit.sharding.checks.tolerances import epsilon, precision_of
from parakit.sharding.checks.tracing import LOSS, Call, Key, Trace

_CAUSES = {
    "parameter": "Its values changed in sharding: the pieces are out of order, or the ranks started from "
    "different ones.",
    "output": "All that ran before it agrees, so the fault is in it or in the code that makes its input.",
    "loss": "Every output agrees, so the losses of the ranks or microbatches do not add up to the global "
    "batch's. Is it a mean over unequal counts, or does it compare rows with each other, as batch "
    "normalisation or an auxiliary or contrastive loss does?",
    "input gradient": "The forward pass is right, and the backward pass goes wrong here. Is a sum over the "
    "ranks missing, or done twice?",
    "gradient": "The forward pass is right, so the fault is in how this gradient is reduced, or in the "
    "backward pass of the code just after this module.",
    "rows": "It mixes the rows of a batch, as batch normalisation does, and a rank sees only its own.",
    "tie": "The plain model shares this parameter between modules, and sharding broke the tie.",
}


@dataclass
class Judge:
    """One rank's sharded step, beside the plain model's on the global batch and on the rank's own rows."""

    sharded: Trace
    whole: Trace
    own: Trace  # `whole` itself, if the batch is not split.
    ranks: int
    dtype: torch.dtype
    reduce_dtype: torch.dtype
    noise: dict[Key, float] = field(default_factory=dict)

    def add_noise(self, whole: Mapping[Key, float], own: Mapping[Key, float]) -> None:
        for key in self._errors:
            seen = (whole if key.kind in ("loss", "gradient") else own).get(key, 0.0)
            self.noise[key] = max(self.noise.get(key, 0.0), seen)

    def comparisons(self) -> dict[Key, Comparison]:
        """In the order of a step, so that the first that differs is where the fault starts."""
        rows = {key: self._compare(key) for key in self._errors}
        self._excuse_shares(rows)
        self._follow_gradients(rows)
        if self.own is not self.whole and _first_difference(rows) == LOSS:
            self._find_mixing(rows)
        return rows

    def _compare(self, key: Key, error: float | None = None, cause: str | None = None) -> Comparison:
        error = self._errors[key] if error is None else error
        if key.kind == "parameter":
            dtype = self.sharded.values.get(key, self.whole.values[key]).dtype
            tolerance = epsilon(dtype if dtype.is_floating_point else torch.float32)
        else:
            dtype = max(self.dtype, self.reduce_dtype, key=epsilon) if key.kind == "gradient" else self.dtype
            tolerance = precision_of(dtype).tolerance(self.noise.get(key, 0.0))
        verdict: Verdict = "same" if error <= tolerance else "differs"
        if math.isnan(error) or math.isinf(tolerance):
            verdict = "not compared"
        module, tensor = key.name, ""
        if key.kind in ("parameter", "gradient"):
            module, tensor = key.name.rpartition(".")[0], key.name
        elif key.kind == "input gradient":
            module = self._blamed[key]
        elif key.kind == "output":
            tensor = ", ".join(
                f"{noun} {n + 1}" for noun, n in (("call", key.number), ("tensor", key.place)) if n
            )
        cause = cause or ("tie" if key.kind == "gradient" and key.name in self._untied else key.kind)
        return Comparison(module, key.kind, tensor, error, tolerance, verdict, cause=_CAUSES[cause])

    @property
    def order(self) -> list[Key]:
        """The keys of a whole step, of which a pipeline's rank has only some."""
        outputs = [key for key in self.own.values if key.kind == "output"]
        return [
            *(Key("parameter", name) for name in self._names),
            *outputs,
            LOSS,
            *self._backward_order(self._names),
        ]

    @cached_property
    def _names(self) -> list[str]:
        firsts = [names[0] for names in self._ties]
        return firsts + sorted(self._untied - set(firsts))

    @cached_property
    def _errors(self) -> dict[Key, float]:
        """NaN stands for a tensor that has no counterpart."""
        names = self._names
        errors = {Key("parameter", name): self._parameter_error("parameter", name) for name in names}
        for key, value in self.own.values.items():
            # A module's scalar is its loss over this rank's rows, whose scale is the step's business.
            is_partial_loss = value.ndim == 0 and self.own is not self.whole
            if key.kind == "output" and key in self.sharded.values and not is_partial_loss:
                errors[key] = self._output_error(key)
        errors[LOSS] = relative_error(
            self.sharded.values[LOSS].reshape(()), self.whole.values[LOSS].reshape(())
        )
        scale = None
        for key in self._backward_order(names):
            if key.kind == "gradient":
                errors[key] = self._parameter_error("gradient", key.name)
            elif key in self.sharded.values and key in self.own.values:
                value, plain = self.sharded.values[key], self.own.values[key]
                if self.own is not self.whole:  # The step weights this rank's loss by its part of the batch.
                    scale = scale or _ratio(value, plain)
                    value = value.float() / (scale or 1)
                errors[key] = share_error(value, plain, self.ranks)
        return errors

    def _output_error(self, key: Key) -> float:
        value = self.sharded.values[key]
        error = share_error(value, self.own.values[key], self.ranks)
        if error > epsilon(self.dtype) and self.own is not self.whole and key in self.whole.values:
            # A module may see the global batch after all, as SyncBatchNorm does.
            return min(error, share_error(value, self.whole.values[key], self.ranks))
        return error

    def _parameter_error(self, kind: Kind, name: str) -> float:
        key, weights = Key(kind, name), Key("parameter", name)
        if weights not in self.sharded.values:
            return math.nan
        if key not in self.sharded.values:  # Sharding froze it.
            return 1.0
        value, plain = self.sharded.values[key], self.whole.values[key]
        if value.shape == plain.shape:
            return relative_error(value, plain)
        # A piece that was cut by hand shows by its values which part it is.
        piece, source = self.sharded.values[weights], self.whole.values[weights]
        parts = parts_like(piece, source, self.ranks)
        fitting = [index for index in parts if torch.equal(piece, take(source, index).to(piece.dtype))]
        return min((relative_error(value, take(plain, index)) for index in fitting), default=math.nan)

    @cached_property
    def _ties(self) -> list[list[str]]:
        """The names of each parameter of the plain model."""
        names: dict[int, list[str]] = {}
        for key, value in self.whole.values.items():
            if key.kind == "parameter":
                names.setdefault(id(value), []).append(key.name)
        return list(names.values())

    @cached_property
    def _untied(self) -> set[str]:
        def tensors(names: list[str]) -> set[int]:
            return {id(self.sharded.values.get(Key("parameter", name))) for name in names}

        return {name for names in self._ties if len(tensors(names)) > 1 for name in names}

    @cached_property
    def _blamed(self) -> dict[Key, str]:
        """A key for each input, with the smallest module that holds all of the innermost that took it."""
        blamed = {}
        for keys in self.own.readers:
            outer = {call for key in keys for call in self.own.outer_calls(key.call)}
            inner = [key for key in keys if key.call not in outer]
            blamed[inner[0]] = _common_module([key.name for key in inner])
        return blamed

    def _backward_order(self, names: list[str]) -> Iterator[Key]:
        """A gradient is complete when the backward pass reaches the first call that used its tensor."""
        starts = {call: place for place, call in enumerate(self.own.callers)}

        def start(name: str) -> int:
            while name and Call(name, 0) not in starts:
                name = name.rpartition(".")[0]
            return starts.get(Call(name, 0), 0)

        first_use = {name: min(map(start, tied)) for tied in self._ties for name in tied}
        trained = [name for name in names if Key("gradient", name) in self.whole.values]
        places = {Key("gradient", name): first_use[name] for name in trained}
        places.update({key: starts[key.call] for key in self._blamed})
        return iter(sorted(places, key=lambda key: -places[key]))

    def _excuse_shares(self, rows: dict[Key, Comparison]) -> None:
        """A bare share may be any part or summand of its tensor, so the module around it decides."""
        cut = {
            key.name.rpartition(".")[0]
            for key in rows
            if key.kind == "parameter" and key in self.sharded.values and not self._has_plain_shape(key)
        }
        outputs = [key for key in rows if key.kind == "output"]
        bare = {key for key in outputs if key.name in cut or not self._has_plain_shape(key)}
        is_wrong: dict[Call, bool] = {}
        for key in (key for key in outputs if key not in bare):
            is_wrong[key.call] = is_wrong.get(key.call, False) or rows[key].verdict == "differs"
        for key in (key for key in bare if rows[key].verdict == "differs"):
            around = [is_wrong[call] for call in self.own.outer_calls(key.call) if call in is_wrong]
            if not (around[0] if around else rows[LOSS].verdict == "differs"):
                rows[key] = rows[key]._replace(verdict="not compared")

    def _has_plain_shape(self, key: Key) -> bool:
        shapes = [trace.values[key].shape for trace in (self.own, self.whole) if key in trace.values]
        return self.sharded.values[key].shape in shapes

    def _follow_gradients(self, rows: dict[Key, Comparison]) -> None:
        """An input's gradient may still await its sum, so it counts only if a parameter's is wrong next."""
        suspects: list[Key] = []
        harmless: list[Key] = []
        for key, row in rows.items():
            if key.kind == "gradient" and row.verdict == "differs":
                suspects.clear()
                break
            if key.kind == "input gradient" and row.verdict == "differs":
                suspects.append(key)
            elif key.kind == "input gradient" and row.verdict == "same":
                harmless, suspects = harmless + suspects, []
        for key in harmless + suspects:
            rows[key] = rows[key]._replace(verdict="not compared")

    def _find_mixing(self, rows: dict[Key, Comparison]) -> None:
        """Marks the outputs that are right for this rank's rows alone, but not for the global batch."""
        plain = [key for key in rows if key.kind == "output" and key in self.whole.values]
        roots = [key for key in plain if not self.own.outer_calls(key.call)]
        batch = {(len(self.own.values[key]), len(self.whole.values[key])) for key in roots}
        for key in plain:
            value, whole = self.sharded.values[key], self.whole.values[key]
            if value.ndim and (len(value), len(whole)) in batch and value.shape[1:] == whole.shape[1:]:
                rows[key] = self._compare(key, share_error(value, whole, self.ranks), "rows")


def _first_difference(rows: Mapping[Key, Comparison]) -> Key | None:
    return next((key for key, row in rows.items() if row.verdict == "differs"), None)


def _common_module(names: list[str]) -> str:
    name = names[0]
    while name and not all(f"{other}.".startswith(f"{name}.") for other in names):
        name = name.rpartition(".")[0]
    return name


def _ratio(value: Tensor, plain: Tensor) -> float | None:
    if value.shape != plain.shape or not plain.any():
        return None
    return (value.double().norm() / plain.double().norm()).item()
