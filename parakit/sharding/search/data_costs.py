"""The least that FSDP, the reduction of gradients and the optimizer add to a plan's time and memory."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from parakit.sharding.search.choices import Choice
from parakit.sharding.search.outlines import Holder, Outline, Size
from parakit.sharding.search.profiles import Profile
from parakit.sharding.search.study import Study
from parakit.sharding.simulate.constants import MEMORY_SHARE
from parakit.sharding.simulate.hardware import Hardware
from parakit.sharding.simulate.links import collective_seconds


@dataclass(frozen=True)
class DataCosts:
    """Arrays have an entry for each position along the pipeline."""

    alone: np.ndarray  # Seconds after the last backward pass, in which nothing else runs.
    first: float  # Seconds before the first kernel.
    copying: float  # Seconds of kernels in between.
    gathering: tuple[float, float]  # What can run beside one microbatch's forward, and backward.
    reducing: float  # What can run beside a backward that reduces.
    microbatches: int
    reductions: int
    state: np.ndarray  # Bytes that are always held.
    beside: np.ndarray  # More bytes at the peak of the activations.
    gradients: np.ndarray  # More again, from the second microbatch on.
    updating: np.ndarray  # More bytes in the optimizer's step.

    def step_seconds(self, ends: np.ndarray, forward: float, backward: float) -> float:
        """`ends` are the times at which the positions would be done without all this."""
        if len(ends) > 1:
            return float((ends + self.alone).max()) + self.first
        before, during = self.gathering
        each, last = max(backward, during), max(backward, during + self.reducing)
        linked = self.microbatches * (max(forward, before) + each) + self.reductions * (last - each)
        return max(ends[0] + self.copying, linked) + self.first + float(self.alone[0])

    def peak_bytes(self, activations: np.ndarray, later: np.ndarray) -> float:
        """`later` is the peak of the activations once there are gradients, or minus infinity."""
        passing = np.maximum(activations, later + self.gradients) + self.beside
        return float((self.state + np.maximum(passing, self.updating)).max())


def data_costs(choice: Choice, outline: Outline, base: Profile, study: Study) -> DataCosts:
    """`base` is the probe of the whole model on one rank."""
    count = 1 if choice.pp > 1 else min(choice.microbatches, choice.rows_of(study.rows))
    plain = choice._replace(sequence=False, recompute=(), microbatches=count)
    return _data_costs(plain, outline, base, study.hardware, ("ep", *study.expert_axes))


@functools.lru_cache(maxsize=2**15)
def _data_costs(
    choice: Choice, outline: Outline, base: Profile, hardware: Hardware, spreading: tuple[str, ...]
) -> DataCosts:
    holders, parts = outline.holders, choice.shards * choice.tp
    stored, trained = (np.array([getattr(h, name) for h in holders]) for name in ("stored", "trained"))
    # Parameters that the step does not use get no gradient. Any position may be the one that holds them.
    unused = max(0.0, 1 - base.gradients / (outline.gradient_bytes or 1))
    used = np.maximum(0, 1 - unused / np.maximum(trained, 1e-30))
    trained = trained * used
    state = (base.held["parameters"] * stored + base.held["optimizer"] * trained) / parts
    links = _Links(choice, hardware, spreading)
    is_fsdp, is_gpu = choice.shards > 1, hardware.device == "cuda"
    bandwidth = hardware.memory_bandwidth * (MEMORY_SHARE if is_gpu else 1)
    split = links.split
    alone = base.optimizer_seconds * trained / parts
    totals = np.array([holder.total for holder in holders]) * used[:, None] / split
    updating = outline.gradient_bytes * trained / parts
    whole = totals[:, 1] if is_fsdp else np.minimum(totals[:, 1], updating)
    gradients = whole if choice.reduce_once else updating
    reductions = 1 if choice.reduce_once else choice.microbatches
    first = copying = reducing = before = during = 0.0
    if choice.pp > 1:
        # A stage stays gathered, and its gradients stay whole until its last backward pass is over.
        beside = totals[:, 0] * is_fsdp
        alone = alone + used * [links.reduce_all(holder) * is_fsdp for holder in holders]
    else:
        (holder,) = holders
        smallest = Size(*map(min, zip(*holder.units, strict=True))) if holder.units else Size(0, 0)
        beside = np.array([is_fsdp * holder.root.parameters / split])
        blocks = used[0] * sum(count * links.gather(size) for size, count in holder.units.items())
        first, reducing = links.gather(holder.root), used[0] * links.reduce_all(holder)
        moved = 2 * totals[0, 0] - holder.root.parameters / split
        copying = is_fsdp * 2 * (choice.microbatches * moved + reductions * totals[0, 1]) / bandwidth
        if is_gpu:
            last = used[0] * links.reduce(holder.root) * is_fsdp
            alone, reducing = alone + last, reducing - last
            before = during = max(0.0, blocks - 2 * links.gather(smallest))
        else:  # Nothing overlaps.
            copying += choice.microbatches * 2 * blocks + reductions * reducing
            reducing = 0.0
    seconds = alone, first, copying, (before, during), reducing
    return DataCosts(*seconds, choice.microbatches, reductions, state, beside, gradients, updating)


class _Links:
    """The collectives of a unit. Experts have fewer ranks to share with, so the cheapest counts."""

    def __init__(self, choice: Choice, hardware: Hardware, spreading: tuple[str, ...]) -> None:
        self._choice, self._hardware = choice, hardware
        sharded = tuple(axis for axis in ("dp", "ep", "cp") if getattr(choice, axis) > 1)
        self._groups = {sharded, tuple(axis for axis in sharded if axis not in spreading)}
        self._groups.add(tuple(axis for axis in sharded if axis != "ep"))
        self.split: int = choice.tp * math.prod(getattr(choice, axis) for axis in set(spreading))

    def gather(self, unit: Size) -> float:
        return self._sharded("all_gather", unit.parameters)

    def reduce(self, unit: Size) -> float:
        return self._sharded("reduce_scatter", unit.gradients) + self._replicated(unit.gradients)

    def reduce_all(self, holder: Holder) -> float:
        """On a GPU the two kinds of collective overlap. Buckets may join any units' all-reduces."""
        units = [(holder.root, 1), *holder.units.items()]
        scattering = sum(count * self._sharded("reduce_scatter", size.gradients) for size, count in units)
        replicating = self._replicated(holder.total.gradients)
        return max(scattering, replicating) if self._hardware.device == "cuda" else scattering + replicating

    def _sharded(self, operation: str, size: int) -> float:
        mesh, share = self._choice.mesh, size / self.split
        times = (collective_seconds(operation, share, mesh, axes, self._hardware) for axes in self._groups)
        return min(times) if size else 0.0

    def _replicated(self, size: int) -> float:
        choice = self._choice
        if choice.rep == 1 or not size:
            return 0.0
        share = size / choice.tp / choice.shards
        return collective_seconds("all_reduce", share, choice.mesh, ("rep",), self._hardware)
