"""The ids of several tables in one form, and their division among the ranks that hold the rows.

This is done on the host, in NumPy and for all tables at once: the sizes of the messages are needed there,
and a model with many tables would otherwise spend its time starting small operations.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from parakit.geometry.mesh import Ints

NOTHING: Ints = np.empty(0, np.int64)


class Batch(NamedTuple):
    """Ids, table after table, and where each stood in the input; for bags, how many are in each.

    `counts` has the number of ids of each table, and `outputs` the number of vectors that they ask for.
    If those are only some of the input's, `targets` says which.
    """

    ids: Ints
    places: Ints
    lengths: Ints | None
    counts: Ints
    outputs: Ints
    targets: Ints = NOTHING

    def digests(self) -> list[int]:
        """For each table, a checksum of its ids and their bags."""
        digests = [zlib.crc32(self.ids[part].tobytes()) for part in slices(self.counts.tolist())]
        if self.lengths is None:
            return digests
        bags = zip(slices(self.outputs.tolist()), digests, strict=True)
        return [zlib.crc32(self.lengths[part].tobytes(), digest) for part, digest in bags]


def by_row(batch: Batch, rows: list[int], owners: int) -> list[Batch]:
    """What to ask of each owner of a table's `rows` consecutive rows. Its ids count from its first row.

    An owner hears only of the bags in which it has a row, so traffic does not grow with the ranks.
    """
    # Dividing by one number is several times as fast as by an array.
    stride = rows[0] if len(set(rows)) == 1 else np.repeat(rows, batch.counts)
    owner = batch.ids // stride
    order = owner.astype(np.min_scalar_type(owners)).argsort(kind="stable")  # Narrow keys get a radix sort.
    ids, places = (batch.ids - owner * stride)[order], batch.places[order]
    blocks = np.bincount(owner * len(rows) + run_of_each(batch.counts), minlength=owners * len(rows))
    counts = blocks.reshape(owners, -1)
    parts = slices(counts.sum(1).tolist())
    if batch.lengths is None:
        return [
            Batch(ids[part], places[part], None, count, count, places[part])
            for part, count in zip(parts, counts, strict=True)
        ]
    bags, ends = run_of_each(batch.lengths)[order], np.concatenate([[0], blocks.cumsum()])
    is_first = np.empty(len(bags) + 1, bool)
    is_first[1:-1], is_first[ends] = bags[1:] != bags[:-1], True
    firsts = is_first.nonzero()[0]
    lengths, targets = np.diff(firsts), bags[firsts[:-1]]
    outputs = np.diff(firsts.searchsorted(ends)).reshape(owners, -1)
    return [
        Batch(ids[part], places[part], lengths[runs], count, output, targets[runs])
        for part, runs, count, output in zip(
            parts, slices(outputs.sum(1).tolist()), counts, outputs, strict=True
        )
    ]


def by_table(batch: Batch, owner: list[int], owners: int) -> list[Batch]:
    """What to ask of each owner of whole tables. The tables must come in the order of their owners."""
    owned = np.arange(owners)[:, None] == owner
    counts, outputs = owned * batch.counts, owned * batch.outputs
    parts, runs = slices(counts.sum(1).tolist()), slices(outputs.sum(1).tolist())
    lengths = [None if batch.lengths is None else batch.lengths[run] for run in runs]
    return [
        Batch(batch.ids[part], batch.places[part], lengths[rank], counts[rank], outputs[rank])
        for rank, part in enumerate(parts)
    ]


def slices(sizes: Iterable[int]) -> list[slice]:
    """Consecutive stretches of these sizes."""
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))


def run_of_each(lengths: Ints) -> Ints:
    """For the items in runs of these lengths, such as the ids in bags, the number of each one's run."""
    return np.arange(len(lengths)).repeat(lengths)
