"""Lower bounds for a plan's time and memory, from probes of plans that split the work less."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from parakit.sharding.plan.schedules import schedule_of
from parakit.sharding.search.choices import Choice
from parakit.sharding.search.data_costs import data_costs
from parakit.sharding.search.outlines import Outline
from parakit.sharding.search.profiles import AFTER, BEFORE, Pass, Profile
from parakit.sharding.search.study import Study
from parakit.sharding.simulate.links import collective_seconds


class Bound(NamedTuple):
    seconds: float
    bytes: int


class _Stages(NamedTuple):
    """For each stage, the least that a microbatch takes. `weights` is a part of `backward`."""

    forward: np.ndarray
    backward: np.ndarray
    weights: np.ndarray
    kept: np.ndarray
    peak: np.ndarray


def probes_of(choice: Choice) -> list[Choice]:
    """Those that tell about a plan, from the ones that most plans share to the one that is most like it."""
    base = Choice(ep=choice.ep)
    tensor = base._replace(tp=choice.tp, sequence=choice.sequence)
    own = tensor._replace(cp=choice.cp, recompute=choice.recompute)
    chain = (
        Choice(),
        base,
        base._replace(recompute=choice.recompute),
        tensor,
        base._replace(cp=choice.cp),
        own,
    )
    return list(dict.fromkeys(chain))


class Bounds:
    """They rise as `profiles` gains probes. It must have that of `Choice()`."""

    def __init__(self, study: Study, profiles: dict[Choice, Profile]) -> None:
        self._study, self._profiles = study, profiles
        self._model_parts: dict[object, tuple[np.ndarray, np.ndarray, float, float]] = {}
        self._tables: dict[tuple[Profile, Outline], tuple[list[tuple[Pass, Pass]], np.ndarray]] = {}

    def __call__(self, choice: Choice, *, played: bool = False) -> Bound:
        """`played` goes through the pipeline's schedule, which takes longer than a formula."""
        known = tuple(probe for probe in probes_of(choice) if probe in self._profiles)
        key = (choice._replace(rep=1, dp=choice.rep * choice.dp), known, played)
        if key not in self._model_parts:
            self._model_parts[key] = self._model_part(choice, known, played)
        ends, activations, forward, backward = self._model_parts[key]
        outline, base = self._study.outline(choice), self._profiles[Choice()]
        data = data_costs(choice, outline, base, self._study.hardware)
        seconds = data.step_seconds(ends, forward, backward)
        return Bound(seconds, int(data.peak_bytes(activations)))

    def _model_part(
        self, choice: Choice, known: tuple[Choice, ...], played: bool
    ) -> tuple[np.ndarray, np.ndarray, float, float]:
        """When each position is done, its activations, and one microbatch's time in the two passes."""
        outline, rows = self._study.outline(choice), math.ceil(self._study.rows / choice.shares)
        count = min(choice.microbatches, rows)
        mean = self._stages(choice, known, outline, rows / count)
        if choice.pp == 1:
            largest = mean.peak * math.ceil(rows / count) / (rows / count)
            forward, backward = float(mean.forward[0]), float(mean.backward[0])
            return np.array([count * (forward + backward)]), largest, forward, backward
        least = mean if rows % count == 0 else self._stages(choice, known, outline, rows // count)
        ends = _pipeline_ends(outline, count, mean, least)
        if played:
            timing = schedule_of(outline.plan, count).timed(least.forward, least.backward, least.weights)
            ends = np.maximum(ends, [spans[-1].end for spans in timing.spans])
        return ends, _pipeline_activations(outline, count, least, played), 0.0, 0.0

    def _stages(self, choice: Choice, known: tuple[Choice, ...], outline: Outline, rows: float) -> _Stages:
        hardware, size = self._study.hardware, max(len(outline.stages), 1)
        working, launching = np.zeros((2, 2, size))
        weights, kept, peak = np.zeros((3, size))
        lanes: dict[tuple[str, ...], np.ndarray] = {}
        for probe in known:
            profile = self._profiles[probe]
            parts, counts = self._table(profile, outline)
            share = rows / profile.rows * probe.tp * probe.cp / (choice.tp * choice.cp)
            # Each rank runs the kernels of its own experts only.
            calls = float(probe.ep == choice.ep)
            for side in range(2):
                device = [pair[side].seconds * share + pair[side].overhead * calls for pair in parts]
                working[side] = np.maximum(working[side], counts @ device)
                host = [pair[side].launching * calls for pair in parts]
                launching[side] = np.maximum(launching[side], counts @ host)
            for axes in {axes for pair in parts for one in pair for _, axes, _ in one.collectives}:
                waits = [
                    [self._waits(pair[side], axes, choice, share) for pair in parts] for side in range(2)
                ]
                lanes[axes] = np.maximum(lanes.get(axes, 0), np.array(waits) @ counts.T)
            late = [max(0, backward.linear - forward.linear) * share for forward, backward in parts]
            weights = np.maximum(weights, counts @ late)
            if probe.recompute == choice.recompute:
                held = counts @ [forward.kept * share for forward, _ in parts]
                kept = np.maximum(kept, held)
                peak = np.maximum(peak, _peaks(profile, outline) * share)
        busy = working + sum(lanes.values())
        seconds = np.maximum(busy, launching) if hardware.device == "cuda" else busy + launching
        return _Stages(seconds[0], seconds[1], weights, kept, np.maximum(peak, kept))

    def _waits(self, one: Pass, axes: tuple[str, ...], choice: Choice, share: float) -> float:
        return sum(
            count * collective_seconds(operation, size * share, choice.mesh, axes, self._study.hardware)
            for (operation, along, size), count in one.collectives.items()
            if along == axes and "dp" not in axes
        )

    def _table(self, profile: Profile, outline: Outline) -> tuple[list[tuple[Pass, Pass]], np.ndarray]:
        """The different parts of the model, and how often each stage has each."""
        if (profile, outline) not in self._tables:
            parts = list(dict.fromkeys(profile.parts.values()))
            found = [Counter(stage) for stage in _parts_by_stage(profile, outline)]
            self._tables[profile, outline] = parts, np.array([[of[part] for part in parts] for of in found])
        return self._tables[profile, outline]


def _parts_by_stage(profile: Profile, outline: Outline) -> list[list[tuple[Pass, Pass]]]:
    if not outline.stages:
        return [list(profile.parts.values())]
    names = [list(stage.blocks) for stage in outline.stages]
    names[0].insert(0, BEFORE)
    names[-1].append(AFTER)
    return [[profile.parts[name] for name in stage if name in profile.parts] for stage in names]


@functools.lru_cache(maxsize=4096)
def _peaks(profile: Profile, outline: Outline) -> np.ndarray:
    """For each stage, the most that one microbatch holds at a time."""
    peaks = []
    for stage in _parts_by_stage(profile, outline):
        kept = peak = 0
        for forward, backward in stage:
            peak = max(peak, kept + forward.peak, kept + forward.kept + backward.peak)
            kept += forward.kept
        peaks.append(peak)
    return np.array(peaks)


def _pipeline_ends(outline: Outline, count: int, mean: _Stages, least: _Stages) -> np.ndarray:
    """A position starts after the stages before its own, and then has all of its work to do."""
    positions, ranks = [stage.position for stage in outline.stages], len(outline.holders)
    loads = np.bincount(positions, mean.forward + mean.backward) * count
    ends = np.cumsum([0, *least.forward[: ranks - 1]]) + loads
    if outline.plan.pipeline is not None and not outline.plan.pipeline.kind.defers_weights:
        for position in reversed(range(ranks - 1)):  # The last gradient has to travel back.
            ends[position] = max(ends[position], ends[position + 1] + least.backward[position])
    return ends


def _pipeline_activations(outline: Outline, count: int, least: _Stages, played: bool) -> np.ndarray:
    positions, ranks = [stage.position for stage in outline.stages], len(outline.holders)
    if played:
        most = np.zeros(ranks)
        for position, actions in enumerate(schedule_of(outline.plan, count).actions):
            held = 0.0
            for kind, stage, _ in actions:
                if kind == "forward":
                    held += least.kept[stage]
                    most[position] = max(most[position], held)
                elif kind == "backward":
                    held -= least.kept[stage]
                    most[position] = max(most[position], held + least.peak[stage])
        return most
    # Every schedule fills the pipeline before its first backward pass.
    waiting = np.minimum(count, ranks - np.arange(ranks)) - 1
    smallest = np.full(ranks, np.inf)
    np.minimum.at(smallest, positions, least.kept)
    return np.bincount(positions, least.kept) + waiting * smallest
