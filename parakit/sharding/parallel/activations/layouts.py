"""The ways in which an activation lies on the ranks of one axis. Nothing here takes part in autograd.

On two axes the layouts nest: the share along the context axis is itself split along the tensor axis. The
inner layout may differ between the ranks of the context axis, so their collectives never carry one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from parakit.sharding.parallel.collectives import chunk_sizes
from parakit.tensors.compat import subclasses

Part = tuple[int, ...]  # How much of a stretch each rank holds, in the order of the ranks.
Run = tuple[int, int]  # A start and a length.
# What an axis splits: a layer's features, the sequence between such layers, or the sequence throughout.
Role = Literal["features", "sequence", "context"]


class Spread(Tensor):
    """A split activation, as far as layouts and gradient hooks need to know one."""

    is_outer = False  # Whether it is split along a context axis.

    def share(self) -> Any:
        raise NotImplementedError

    def full_tensor(self) -> Tensor:
        raise NotImplementedError

    def bare(self, cut: Cut | None = None) -> Tensor:
        """This rank's plain share under a cut, or with None the whole."""
        raise NotImplementedError


def bare(x: Tensor, cut: Cut | None = None) -> Tensor:
    """As `Spread.bare`, for any tensor."""
    if isinstance(x, Spread):
        return x.bare(cut)
    return x if cut is None else cut.take(x)


@dataclass(frozen=True)
class Peers:
    """A process group as a plain value, which compiled code can compare."""

    name: str
    size: int
    index: int
    role: Role = "features"
    inner: Peers | None = None  # Of a context axis: the tensor axis, which splits attention's heads too.

    @staticmethod
    def named(name: str, role: Role = "features", inner: str | None = None) -> Peers:
        group = subclasses.group_named(name)
        within = None if inner is None else Peers.named(inner)
        return Peers(name, group.size(), dist.get_rank(group), role, within)

    @property
    def is_outer(self) -> bool:
        return self.role == "context"

    @property
    def splits_sequence(self) -> bool:
        return self.role != "features"

    def reduced(self, x: Tensor, reduction: str = "sum") -> Tensor:
        return subclasses.all_reduce(bare(x), reduction, self.name)

    def exchanged(
        self, outgoing: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Sequence[int]]]
    ) -> list[list[Tensor]]:
        """Sends each rank some plain tensors of one dtype, and gets those of these shapes from each."""
        others = [rank for rank in range(self.size) if rank != self.index]
        pieces = [piece for rank in others for piece in outgoing[rank]]
        sizes = [[math.prod(shape) for shape in theirs] for theirs in shapes]
        sent, received = [0] * self.size, [0] * self.size
        for rank in others:
            sent[rank], received[rank] = sum(piece.numel() for piece in outgoing[rank]), sum(sizes[rank])
        buffer, start = pieces[0].new_empty(sum(sent)), 0
        for piece in pieces:
            buffer.narrow(0, start, piece.numel()).view(piece.shape).copy_(piece)
            start += piece.numel()
        arrivals = subclasses.all_to_all(buffer, received, sent, self.name).split(received)
        found = [list(outgoing[self.index])] * self.size
        for rank in others:
            flat = arrivals[rank].split(sizes[rank])
            found[rank] = [piece.view(*shape) for piece, shape in zip(flat, shapes[rank], strict=True)]
        return found


@dataclass(frozen=True)
class Terms:
    """Each rank holds one term of a sum, such as its part of the gradient of a Colwise layer's input."""

    peers: Peers

    def join(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        """The whole tensor."""
        return self.peers.reduced(local)

    def take(self, whole: Tensor) -> Tensor:
        """This rank's share of a whole tensor."""
        return whole if self.peers.index == 0 else torch.zeros_like(whole)


@dataclass(frozen=True)
class Cut:
    """One dim is dealt out to the ranks.

    The dim is `repeats` copies of a row of parts, and each part is divided among the ranks. Plain chunks
    are one part, a fused query, key and value three, and heads that were merged with a batch repeat once
    for each of its rows. Parts are proportions, so a dim of heads and one of their features have one cut.
    """

    peers: Peers
    dim: int
    parts: tuple[Part, ...]
    repeats: int = 1

    @staticmethod
    def of(peers: Peers, dim: int, parts: Sequence[Part]) -> Cut:
        """The cut with these parts, in the one form that makes equal cuts compare equal."""
        unit = math.gcd(*itertools.chain(*parts))
        kept = tuple(tuple(count // unit for count in part) for part in parts if any(part))
        period = next(n for n in range(1, len(kept) + 1) if kept == kept[:n] * (len(kept) // n))
        return Cut(peers, dim, kept[:period], len(kept) // period)

    @staticmethod
    def chunks(peers: Peers, dim: int, widths: Sequence[int]) -> Cut:
        """Stretches of these widths, each split as a layout splits a parameter."""
        return Cut.of(peers, dim, [tuple(chunk_sizes(int(width), peers.size)) for width in widths])

    @staticmethod
    def even(peers: Peers, dim: int, size: int) -> Cut:
        """One stretch for each rank, whose lengths differ by one at most."""
        if size % peers.size == 0:
            return Cut(peers, dim, ((1,) * peers.size,))
        each, extra = divmod(int(size), peers.size)
        return Cut(peers, dim, (tuple(each + (rank < extra) for rank in range(peers.size)),))

    @cached_property
    def held(self) -> tuple[int, ...]:
        """Each rank's proportion."""
        return tuple(map(sum, zip(*self.parts, strict=True)))

    @cached_property
    def period(self) -> int:
        return sum(self.held)

    def at(self, dim: int, repeats: int | None = None) -> Cut:
        """The same cut of another dim."""
        if dim == self.dim and repeats is None:
            return self
        return Cut(self.peers, dim, self.parts, self.repeats if repeats is None else repeats)

    def fits(self, size: int) -> bool:
        """Whether a dim of this size can be cut so."""
        return size % (self.repeats * self.period) == 0

    def local_size(self, size: int) -> int:
        return size // self.period * self.held[self.peers.index]

    def spelled_out(self, size: int) -> list[Part]:
        """All parts of a dim of this size, in elements."""
        unit = int(size) // (int(self.repeats) * self.period)
        return [tuple(count * unit for count in part) for part in self.parts] * int(self.repeats)

    def within(self, size: int, low: int, high: int) -> tuple[Cut, int]:
        """The cut of a slice whose elements stay on their ranks, and where this rank's start in its share."""
        parts = self.spelled_out(size)
        runs = [_runs(parts, rank) for rank in range(self.peers.size)]
        kept = [[max(0, min(start + n, high) - max(start, low)) for start, n in theirs] for theirs in runs]
        skipped = sum(max(0, min(start + n, low) - start) for start, n in runs[self.peers.index])
        return Cut.of(self.peers, self.dim, list(zip(*kept, strict=True))), skipped

    def take(self, whole: Tensor) -> Tensor:
        """This rank's share of a whole tensor. It may be a view."""
        return self._held_by(self.peers.index, whole).flatten(self.dim, self.dim + 2)

    def take_sum(self, term: Tensor) -> Tensor:
        """This rank's share of the sum of the ranks' tensors, by one reduce-scatter."""
        term, peers, dim = bare(term), self.peers, self.dim
        grids = torch.stack([self._padded(self._held_by(rank, term)) for rank in range(peers.size)])
        grid = subclasses.reduce_scatter(grids, peers.size, peers.name)[0]
        return grid.narrow(dim + 1, 0, self.held[peers.index]).flatten(dim, dim + 2)

    def join(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        """The whole tensor, in new memory."""
        dim = self.dim
        grid = self._padded(self._grid(bare(local), self.held[self.peers.index], shape[dim]))
        grids = subclasses.all_gather(grid.unsqueeze(0), self.peers.size, self.peers.name)
        runs, starts = [], [0] * self.peers.size
        for part in self.parts:
            for rank, count in enumerate(part):
                runs.append(grids[rank].narrow(dim + 1, starts[rank], count))
                starts[rank] += count
        return torch.cat(runs, dim + 1).flatten(dim, dim + 2)

    def recut(self, local: Tensor, size: int, new: Cut) -> Tensor:
        """This rank's share under another cut of the same dim, by one all-to-all."""
        me, ranks = self.peers.index, range(self.peers.size)
        old_parts, new_parts = self.spelled_out(size), new.spelled_out(size)
        outgoing = [_overlaps(_runs(old_parts, me), _runs(new_parts, rank)) for rank in ranks]
        incoming = [_overlaps(_runs(new_parts, me), _runs(old_parts, rank)) for rank in ranks]
        rows = bare(local).movedim(self.dim, 0)
        sent = torch.cat([rows.narrow(0, *run) for runs in outgoing for run in runs] or [rows])
        counts = ([sum(length for _, length in runs) for runs in side] for side in (incoming, outgoing))
        received = subclasses.all_to_all(sent, next(counts), next(counts), self.peers.name)
        places = [run for runs in incoming for run in runs]
        arrivals = received.split([length for _, length in places]) if places else [received]
        in_order = sorted(range(len(arrivals)), key=lambda index: places[index : index + 1])
        return torch.cat([arrivals[index].movedim(0, self.dim) for index in in_order], self.dim)

    def _held_by(self, rank: int, whole: Tensor) -> Tensor:
        grid = self._grid(whole, self.period, whole.shape[self.dim])
        runs = [grid.narrow(self.dim + 1, *run) for run in _runs(self.parts, rank)]
        return runs[0] if len(runs) == 1 else torch.cat(runs, self.dim + 1)

    def _padded(self, grid: Tensor) -> Tensor:
        dim = self.dim + 1
        if not (missing := max(self.held) - grid.shape[dim]):
            return grid
        return torch.cat([grid, grid.new_zeros(*grid.shape[:dim], missing, *grid.shape[dim + 1 :])], dim)

    def _grid(self, x: Tensor, count: int, size: int) -> Tensor:
        return x.unflatten(self.dim, (self.repeats, count, size // (self.repeats * self.period)))


def _runs(parts: Sequence[Part], rank: int) -> list[Run]:
    starts = itertools.accumulate(map(sum, parts), initial=0)
    return [(start + sum(part[:rank]), part[rank]) for start, part in zip(starts, parts, strict=False)]


def _overlaps(mine: list[Run], theirs: list[Run]) -> list[Run]:
    """Where the elements that both have lie, once `mine` are put side by side."""
    found, offset = [], 0
    for start, length in mine:
        for other, other_length in theirs:
            low, high = max(start, other), min(start + length, other + other_length)
            if low < high:
                found.append((offset + low - start, high - low))
        offset += length
    return found
