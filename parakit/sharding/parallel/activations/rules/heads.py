"""Trades some positions of all attention heads for all positions of some, and back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from parakit.sharding.parallel.activations.layouts import Cut, Peers, Run

HEADS, POSITIONS = 1, 2


class HeadTrade:
    """Query heads are dealt out evenly. A key-value head goes to every rank with a query head that uses it.

    Tensors are (batch, heads, positions, width), and travel with the positions outside the heads, which is
    how linear layers and the kernels have them in memory.
    """

    def __init__(self, peers: Peers, heads: int, key_heads: int) -> None:
        self.cut, self._peers, self._key_heads = Cut.even(peers, HEADS, heads), peers, key_heads
        self._queries = _stretches(self.cut.spelled_out(heads)[0])
        self._keys = [_key_runs(*run, heads // key_heads) for run in self._queries]

    def to_heads(self, shares: list[Tensor], lengths: list[int], are_keys: list[bool]) -> list[Tensor]:
        me, ranks = self._peers.index, range(self._peers.size)
        shares = [x.transpose(HEADS, POSITIONS) for x in shares]
        outgoing = [
            [_picked(x, self._runs(rank, is_key)) for x, is_key in zip(shares, are_keys, strict=True)]
            for rank in ranks
        ]
        spans = [self._spans(length) for length in lengths]
        shapes = [
            [(len(x), span[rank][1], *x.shape[2:]) for x, span in zip(outgoing[me], spans, strict=True)]
            for rank in ranks
        ]
        arrived = zip(*self._peers.exchanged(outgoing, shapes), strict=True)
        return [torch.cat(pieces, 1).transpose(HEADS, POSITIONS) for pieces in arrived]

    def to_positions(self, results: list[Tensor], lengths: list[int], are_keys: list[bool]) -> list[Tensor]:
        """The gradients of a key-value head that went to several ranks are added up."""
        me, ranks = self._peers.index, range(self._peers.size)
        results, spans = [x.transpose(HEADS, POSITIONS) for x in results], list(map(self._spans, lengths))
        outgoing = [
            [x.narrow(1, *span[rank]) for x, span in zip(results, spans, strict=True)] for rank in ranks
        ]
        shapes = [
            [
                (*x.shape[:2], sum(count for _, count in self._runs(rank, is_key)), x.shape[3])
                for x, is_key in zip(outgoing[me], are_keys, strict=True)
            ]
            for rank in ranks
        ]
        arrived = zip(zip(*self._peers.exchanged(outgoing, shapes), strict=True), are_keys, strict=True)
        joined = [self._added(pieces) if is_key else torch.cat(pieces, 2) for pieces, is_key in arrived]
        return [x.transpose(HEADS, POSITIONS) for x in joined]

    def _runs(self, rank: int, is_key: bool) -> list[Run]:
        return self._keys[rank] if is_key else [self._queries[rank]]

    def _spans(self, length: int) -> list[Run]:
        each, extra = length // self._peers.size, length % self._peers.size
        return _stretches([each + 1 if rank < extra else each for rank in range(self._peers.size)])

    def _added(self, pieces: Sequence[Tensor]) -> Tensor:
        if sum(piece.shape[2] for piece in pieces) == self._key_heads:
            return torch.cat(list(pieces), 2)
        total = pieces[0].new_zeros(*pieces[0].shape[:2], self._key_heads, pieces[0].shape[3])
        for piece, runs in zip(pieces, self._keys, strict=True):
            for run, part in zip(runs, piece.split([count for _, count in runs], 2), strict=True):
                total.narrow(2, *run).add_(part)
        return total


def _stretches(sizes: Sequence[int]) -> list[Run]:
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))


def _key_runs(first: int, count: int, group: int) -> list[Run]:
    """The key-value heads of these query heads. Kernels need equal groups, so else each gets its own copy."""
    if first % group == 0 and count % group == 0:
        return [(first // group, count // group)]
    used = [head // group for head in range(first, first + count)]
    return [(used[0], 1)] if used[0] == used[-1] else [(head, 1) for head in used]


def _picked(x: Tensor, runs: list[Run]) -> Tensor:
    return x.narrow(2, *runs[0]) if len(runs) == 1 else torch.cat([x.narrow(2, *run) for run in runs], 2)
