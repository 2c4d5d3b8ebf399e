"""Lower bounds for a plan's time and memory, from probes of plans that split the work less."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from parakit.sharding.plan.schedules import Schedule, schedule_of
from parakit.sharding.search.choices import Choice
from parakit.sharding.search.data_costs import data_costs
from parakit.sharding.search.outlines import Outline
from parakit.sharding.search.probes import is_large, probes_of
from parakit.sharding.search.profiles import (
    AFTER,
    BEFORE,
    Part,
    Pass,
    Profile,
    ends_without_data_axes,
    kernel_overhead,
    profile_of,
)
from parakit.sharding.search.study import Study
from parakit.sharding.simulate.links import collective_seconds
from parakit.sharding.simulate.trace import Trace

# Other shapes can spare a small kernel, such as a sum over one row. So only this share of them is counted on.
_LASTING = 0.95
_LINEAR = 0.99  # The share of a large probe's work that is sure to grow with more rows.


class Bound(NamedTuple):
    seconds: float
    bytes: int


class _Stages(NamedTuple):
    """For each stage, the least that a microbatch takes. `weights` is a part of `backward`."""

    forward: np.ndarray
    backward: np.ndarray
    weights: np.ndarray
    summing: np.ndarray  # What each microbatch after the first takes more.
    kept: np.ndarray
    peak: np.ndarray


class _ModelPart(NamedTuple):
    """What a plan takes without the work of its data axes."""

    ends: np.ndarray  # When each position is done.
    activations: np.ndarray
    later: np.ndarray  # The activations' peak once there are gradients.
    forward: float = 0.0  # Of one microbatch, without a pipeline. So is `backward`.
    backward: float = 0.0
    summing: float = 0.0  # The part of `ends` that a plan spares if it reduces every microbatch.


class Bounds:
    """They rise as probes are added. The first is `base`."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._profiles: dict[Choice, Profile] = {}
        self._kin: dict[object, list[Choice]] = {}
        self._model_parts: dict[object, _ModelPart] = {}
        self._played: set[Choice] = set()
        self._seen: dict[tuple[Choice, bool], np.ndarray] = {}
        self._stages = functools.cache(self._stages)  # type: ignore[method-assign]
        self._table = functools.cache(_table)
        self.probes = functools.cache(functools.partial(probes_of, study=study))
        self.base = self.probes(Choice())[0]

    def __call__(self, choice: Choice) -> Bound:
        study, merged = self._study, choice.merged
        chain = self.probes(merged)
        kin = self._kin.get(_splitting(merged), ())
        known = (
            *(probe for probe in chain if probe in self._profiles),
            *(probe for probe in kin if probe not in chain and probe.recompute in ((), choice.recompute)),
        )
        key = merged, known, merged in self._played
        if (part := self._model_parts.get(key)) is None:
            part = self._model_parts[key] = self._model_part(*key)
        data = data_costs(choice, study.outline(choice), self._profiles[self.base], study)
        ends = part.ends if choice.reduce_once else part.ends - part.summing
        if (seen := self._seen.get((merged, choice.shards > 1))) is not None:
            ends = np.maximum(ends, seen)
        seconds = data.step_seconds(ends, part.forward, part.backward)
        return Bound(float(seconds), int(data.peak_bytes(part.activations, part.later)))

    def __contains__(self, probe: Choice) -> bool:
        return probe in self._profiles

    def add(self, probe: Choice, trace: Trace) -> None:
        study = self._study
        rows = probe.microbatch_rows(study.rows)
        self._profiles[probe] = profile_of(trace, rows, study.hardware, study.compiled)
        self._kin.setdefault(_splitting(probe), []).append(probe)

    def play(self, choice: Choice) -> bool:
        """From now on a pipeline's bound follows its schedule, not a formula. False if nothing changes."""
        is_new = choice.pp > 1 and choice.merged not in self._played
        self._played.update([choice.merged] * is_new)
        return is_new

    def learn(self, choice: Choice, trace: Trace) -> None:
        """A pipeline's dry run tells about all that share its ranks out otherwise between rep and dp."""
        if choice.pp > 1:
            ends = ends_without_data_axes(trace, self._study.hardware, self._study.compiled)
            self._seen[choice.merged, choice.shards > 1] = ends

    def _model_part(self, choice: Choice, known: tuple[Choice, ...], played: bool) -> _ModelPart:
        outline, rows = self._study.outline(choice), choice.rows_of(self._study.rows)
        count, splitting = min(choice.microbatches, rows), choice._replace(microbatches=1)
        mean = self._stages(splitting, known, outline, rows / count)
        least = self._stages(splitting, known, outline, rows // count)
        if choice.pp == 1:
            largest = mean.peak * math.ceil(rows / count) / (rows / count)
            summing = (count - 1) * float(mean.summing[0])
            ends = count * (mean.forward + mean.backward) + summing
            later = least.peak if count > 1 else np.array([-np.inf])
            return _ModelPart(ends, largest, later, float(mean.forward[0]), float(mean.backward[0]), summing)
        ends = _pipeline_ends(outline, count, mean, least)
        if not played:
            return _ModelPart(ends, *_filled_activations(outline, count, least))
        schedule = schedule_of(outline.plan, count)
        costs = least.forward, least.backward + least.summing, least.weights + least.summing
        forward, backward, weights = (each.tolist() for each in costs)
        last = np.array([spans[-1].end for spans in schedule.timed(forward, backward, weights).spans])
        ends = np.maximum(ends, last - least.summing.sum())  # The first microbatch sums nothing.
        return _ModelPart(ends, *_played_activations(schedule, least))

    def _stages(self, choice: Choice, known: tuple[Choice, ...], outline: Outline, rows: float) -> _Stages:
        hardware, size = self._study.hardware, max(len(outline.stages), 1)
        working, launching = np.zeros((2, 2, size))
        weights, summing, kept, peak = np.zeros((4, size))
        lanes: dict[tuple[str, ...], np.ndarray] = {}
        for probe in known:
            profile = self._profiles[probe]
            parts, counts = self._table(profile, outline)
            share = rows / profile.rows * probe.tp * probe.cp / (choice.tp * choice.cp)
            if rows > profile.rows:  # Of a small probe only the number of kernels carries over.
                share *= _LINEAR * is_large(profile.rows, self._study)
            is_alike = share == 1 and _splitting(probe) == _splitting(choice)
            lasting = 1.0 if is_alike else _LASTING
            # Each rank runs the kernels of its own experts only.
            calls = lasting * all(
                getattr(probe, a) == getattr(choice, a) for a in ("ep", *self._study.expert_axes)
            )
            for side in range(2):
                device = [
                    (one.products + one.elementwise * lasting + one.copies * is_alike) * share
                    + one.kernels * calls * kernel_overhead(hardware)
                    for one in (part.passes[side] for part in parts)
                ]
                working[side] = np.maximum(working[side], counts @ device)
                host = [part.passes[side].calls * calls * hardware.launch_seconds for part in parts]
                launching[side] = np.maximum(launching[side], counts @ host)
            for axes in {axes for part in parts for one in part.passes for _, axes, _ in one.collectives}:
                waits = [
                    [self._waits(part.passes[side], axes, choice, share) for part in parts]
                    for side in range(2)
                ]
                lanes[axes] = np.maximum(lanes.get(axes, 0), np.array(waits) @ counts.T)
            late = [max(0, part.backward.linear - part.forward.linear) * share for part in parts]
            weights = np.maximum(weights, counts @ late)
            summing = np.maximum(summing, counts @ [part.summing for part in parts])
            if probe.recompute == choice.recompute:
                kept = np.maximum(kept, counts @ [part.forward.kept * share for part in parts])
                peak = np.maximum(peak, _peaks(profile, outline) * share)
        busy = working + sum(lanes.values())
        seconds = np.maximum(busy, launching) if hardware.device == "cuda" else busy + launching
        if hardware.device == "cuda":  # A device that waits for its host sums in that time.
            summing = np.maximum(0, busy[1] + summing - seconds[1])
        return _Stages(seconds[0], seconds[1], weights, summing, kept, np.maximum(peak, kept))

    def _waits(self, one: Pass, axes: tuple[str, ...], choice: Choice, share: float) -> float:
        return sum(
            count * collective_seconds(operation, size * share, choice.mesh, axes, self._study.hardware)
            for (operation, along, size), count in one.collectives.items()
            if along == axes
        )


def _splitting(choice: Choice) -> object:
    return choice.ep, choice.cp, choice.tp, choice.sequence


def _table(profile: Profile, outline: Outline) -> tuple[list[Part], np.ndarray]:
    """The different parts of the model, and how often each stage has each."""
    parts = list(dict.fromkeys(profile.parts.values()))
    found = [Counter(stage) for stage in _parts_by_stage(profile, outline)]
    return parts, np.array([[of[part] for part in parts] for of in found])


def _parts_by_stage(profile: Profile, outline: Outline) -> list[list[Part]]:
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
        for forward, backward, _ in stage:
            peak = max(peak, kept + forward.peak, kept + forward.kept + backward.peak)
            kept += forward.kept
        peaks.append(peak)
    return np.array(peaks)


def _pipeline_ends(outline: Outline, count: int, mean: _Stages, least: _Stages) -> np.ndarray:
    """A position starts after the stages before its own, and then has all of its work to do."""
    positions, ranks = [stage.position for stage in outline.stages], len(outline.holders)
    loads = np.bincount(positions, (mean.forward + mean.backward) * count + mean.summing * (count - 1))
    ends = np.cumsum([0, *least.forward[: ranks - 1]]) + loads
    if outline.plan.pipeline is not None and not outline.plan.pipeline.kind.defers_weights:
        for position in reversed(range(ranks - 1)):  # The last gradient has to travel back.
            ends[position] = max(ends[position], ends[position + 1] + least.backward[position])
    return ends


def _filled_activations(outline: Outline, count: int, least: _Stages) -> tuple[np.ndarray, np.ndarray]:
    """Every schedule fills the pipeline before its first backward pass."""
    positions, ranks = [stage.position for stage in outline.stages], len(outline.holders)
    waiting = np.minimum(count, ranks - np.arange(ranks)) - 1
    smallest = np.full(ranks, np.inf)
    np.minimum.at(smallest, positions, least.kept)
    return np.bincount(positions, least.kept) + waiting * smallest, np.zeros(ranks)


def _played_activations(schedule: Schedule, least: _Stages) -> tuple[np.ndarray, np.ndarray]:
    most, later = np.zeros((2, len(schedule.actions)))
    kept, peak = least.kept.tolist(), least.peak.tolist()
    completing = "weights" if schedule.defers_weights else "backward"
    for position, actions in enumerate(schedule.actions):
        held, lacking = 0.0, {stage for stage, at in enumerate(schedule.positions) if at == position}
        sizes: tuple[list[float], list[float]] = [0.0], [0.0]  # With all gradients, and before.
        for kind, stage, _ in actions:
            held += kept[stage] * ((kind == "forward") - (kind == "backward"))
            sizes[bool(lacking)].append(held + peak[stage] * (kind == "backward"))
            if kind == completing:
                lacking.discard(stage)
        later[position], most[position] = map(max, sizes)
    return most, later
