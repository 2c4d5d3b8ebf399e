"""Shares the writing of replicated data evenly between its replicas."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache

import numpy as np

from parakit.geometry.mesh import Ints
from parakit.geometry.spec import TensorSpec, shards_of
from parakit.planning.chunks import Division, chunks_of, largest_shard

# A cut may move this far, as a fraction of a rank's share, to fall between tensors or between rows.
_SLACK = 0.008
# Rows this short are never cut: that would cost a rank a second file to even out a few bytes.
_SHORT_ROW_BYTES = 512


def bytes_written(tensors: Iterable[tuple[TensorSpec, Division]], world_size: int) -> Ints:
    """The bytes that each rank writes of these tensors."""
    totals = np.zeros(world_size, dtype=np.int64)
    for (spec, division), count in Counter(tensors).items():
        chunks = chunks_of(spec.layout, spec.shape, division)
        np.add.at(totals, chunks.ranks, chunks.boxes.numels * (spec.itemsize * count))
    return totals


def divide(specs: Mapping[str, TensorSpec], whole: Collection[str], world_size: int) -> dict[str, Division]:
    """A division for each tensor. Those in `whole` are left to their lowest ranks.

    Tensors with the same replicas are laid end to end and cut into one stretch a replica, so a
    checkpoint gains at most one cut for each rank, however many tensors it has.
    """
    divisions = dict.fromkeys(specs, Division())
    holders_of = cache(_holders)
    fixed: list[str] = []
    teams: dict[tuple[int, bytes], list[str]] = defaultdict(list)
    for name, spec in specs.items():
        holders = None if name in whole else holders_of(spec)
        (fixed if holders is None else teams[holders]).append(name)
    if not teams:
        return divisions

    loads = bytes_written(((specs[name], divisions[name]) for name in fixed), world_size)
    mean = sum(spec.nbytes for spec in specs.values()) / world_size
    # Tensors with few replicas go first, so that those with many can fill what is left uneven.
    for (replica_count, ranks), names in sorted(teams.items(), key=lambda team: team[0][0]):
        replica_loads = loads[np.frombuffer(ranks, dtype=np.int64).reshape(-1, replica_count)].max(axis=0)
        team = [specs[name] for name in names]
        shares = _share_out(team, replica_loads, mean * _SLACK)
        divisions.update(zip(names, shares, strict=True))
        loads += bytes_written(zip(team, shares, strict=True), world_size)
    return divisions


def _holders(spec: TensorSpec) -> tuple[int, bytes] | None:
    """The table of ranks by (shard, replica) as a key, or None if nothing is replicated."""
    shards = shards_of(spec)
    count = int(shards.replica_counts.max(initial=0))
    if count < 2:
        return None
    places = shards.first_holders[:, None] + np.arange(count) % shards.replica_counts[:, None]
    return count, shards.ranks[places].tobytes()


def _share_out(specs: list[TensorSpec], loads: Ints, slack: float) -> list[Division]:
    largest = {spec: largest_shard(shards_of(spec)) for spec in set(specs)}
    sizes = [largest[spec] for spec in specs]
    ends = np.cumsum([math.prod(size) * spec.itemsize for size, spec in zip(sizes, specs, strict=True)])
    quotas = _fill_to_one_level(loads, int(ends[-1]))
    takers = np.flatnonzero(quotas)
    ideal_cuts = np.cumsum(quotas[takers])[:-1]

    divisions, start, first = [], 0, 0
    for spec, size, end, last in zip(specs, sizes, ends, ideal_cuts.searchsorted(ends).tolist(), strict=True):
        if first == last:
            divisions.append(Division((int(takers[first]),)))
        else:
            cuts = _round_cuts((ideal_cuts[first:last] - start) / spec.itemsize, size, spec.itemsize, slack)
            bounds = np.concatenate([[0], cuts, [math.prod(size)]])
            used = np.flatnonzero(np.diff(bounds))
            divisions.append(Division(tuple(takers[first + used].tolist()), tuple(bounds[used[1:]].tolist())))
        start, first = end, last
    return divisions


def _fill_to_one_level(loads: Ints, total: int) -> np.ndarray:
    """What to add to each load, `total` in all, so that the highest result is as low as can be."""
    level = ((np.cumsum(np.sort(loads)) + total) / np.arange(1, len(loads) + 1)).min()
    return np.maximum(level - loads, 0)


def _round_cuts(ideal: np.ndarray, sizes: tuple[int, ...], itemsize: int, slack: float) -> Ints:
    """Each cut at the coarsest boundary (tensor, row, row of a row...) that is near enough."""
    units = [math.prod(sizes)]
    for dim in range(len(sizes)):
        units.append(math.prod(sizes[dim + 1 :]))
        if units[-1] * itemsize <= _SHORT_ROW_BYTES:
            break
    cuts = np.rint(ideal / units[-1]).astype(np.int64) * units[-1]
    for unit in reversed(units[:-1]):
        coarser = np.rint(ideal / unit).astype(np.int64) * unit
        cuts = np.where(abs(coarser - ideal) * itemsize <= slack, coarser, cuts)
    return np.maximum.accumulate(cuts)
