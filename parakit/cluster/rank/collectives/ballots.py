"""How the members of a call learn, among themselves, that they have all made the same one."""

from __future__ import annotations

import functools
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from parakit.cluster.protocol.collectives import Lane, Signature

# Up to this many ranks all tell each other. More pass the word on, so that no rank sends to all.
_RADIX = 8


class Round(NamedTuple):
    """The digest that a rank sends to each of some others, and the one that it must hear from each of some.

    A rank begins a round when it has ended the last. So one that ends them all knows that all agree.
    """

    sent: dict[int, int]
    expected: dict[int, int]


@functools.lru_cache(maxsize=4096)
def rounds_of(signature: Signature, partners: tuple[int, ...], own: int) -> tuple[Round, ...] | None:
    """Those of rank `own`. None for an exchange in which it does not expect what it sends to itself."""
    operation = "message" if signature.operation in ("send", "recv") else signature.operation
    place = partners.index(own)
    common = _digest(operation, signature.detail, bool(signature.sends))
    if not signature.sends:
        return _spread(partners, place, common)
    if signature.sends[place] != signature.receives[place]:
        return None
    sent, expected = (
        {rank: _digest(common, size) for rank, size in zip(partners, sizes, strict=True) if rank != own}
        for sizes in (signature.sends, signature.receives)
    )
    return Round(sent, expected), *_spread(partners, place, common)


@functools.lru_cache(maxsize=4096)
def lane_number(lane: Lane) -> int:
    return _digest(*lane)


def _spread(partners: tuple[int, ...], place: int, digest: int) -> tuple[Round, ...]:
    size, stride, rounds = len(partners), 1, []
    while stride < size:
        distances = range(stride, min(size, stride * _RADIX), stride)
        sent = {partners[(place + distance) % size]: digest for distance in distances}
        rounds.append(Round(sent, {partners[place - distance]: digest for distance in distances}))
        stride *= _RADIX
    return tuple(rounds)


def _digest(*facts: object) -> int:
    return xxh3_64_intdigest(repr(facts).encode())
