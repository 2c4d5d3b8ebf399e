"""Bytes that several ranks want are read from storage by one of them, and passed on to the others."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import NamedTuple

from parakit.checkpoint.agreement.peers import GroupPeers, Variants
from parakit.checkpoint.io.fetching import UNDER_WAY_BYTES, Parts, slice_of
from parakit.checkpoint.stores.ranges import Ranges, joined, length_of
from parakit.checkpoint.stores.threads import map_in_threads

ROUND_BYTES = 24 << 20
"""What a rank receives before it puts it in place."""
FAN_OUT = 7
"""How many ranks one passes a part to. Any further ones get it from those."""
_WORTH_SHARING = 1.05

Key = tuple[str, int]
"""A file, and the number of a part of it."""


class Route(NamedTuple):
    """This rank's role for one key: it gets `ranges` from `parent` in hop `depth`, or else reads them."""

    key: Key
    ranges: Ranges
    depth: int
    parent: int | None
    children: list[tuple[int, Ranges]]


class Round(NamedTuple):
    hops: int
    routes: list[Route]


def relay(
    peers: GroupPeers,
    wanted: Callable[[], Mapping[Key, Ranges]],
    read: Callable[[Key, Ranges], Parts],
    deliver: Callable[[Key, Parts], None],
    readers: int,
) -> set[Key]:
    """Delivers what other ranks want too, and returns those keys. The rest is left to the caller.

    Every rank calls it, and an error in a callback is raised on all. Up to `readers` threads read.
    """
    rounds = schedule(peers.share(lambda: sorted(wanted().items())), peers.rank)
    if not rounds:
        return set()
    own = deque(route for _, routes in rounds for route in routes if route.parent is None)
    reads: dict[Key, tuple[Future[Parts], int]] = {}
    held: dict[Key, Parts] = {}
    pool = ThreadPoolExecutor(readers, "parakit-relay")

    def read_ahead() -> None:
        room = UNDER_WAY_BYTES - sum(size for _, size in reads.values())
        while own and room > 0:
            key, ranges, *_ = own.popleft()
            reads[key] = pool.submit(read, key, ranges), length_of(ranges)
            room -= reads[key][1]

    def turn_to(routes: list[Route]) -> None:
        read_ahead()
        map_in_threads(lambda key: deliver(key, held.pop(key)), list(held), peers.threads)
        for route in routes:
            if route.parent is None:
                if route.key not in reads:
                    read_ahead()
                held[route.key] = reads.pop(route.key)[0].result()

    try:
        for hops, routes in [*rounds, Round(0, [])]:
            peers.share(partial(turn_to, routes))  # Nobody waits for bytes that another has failed to read.
            for hop in range(1, hops + 1):
                _pass_on(peers, routes, hop, held)
    finally:
        pool.shutdown(cancel_futures=True)
    return {route.key for _, routes in rounds for route in routes}


def schedule(variants: Variants, rank: int) -> list[Round]:
    """The same rounds on every rank, each with this rank's routes. A team is the ranks with equal wants."""
    wants: dict[Key, dict[int, Ranges]] = defaultdict(dict)
    for team, (listed, _) in enumerate(variants):
        for (file, number), ranges in listed:
            wants[file, number][team] = [(start, stop) for start, stop in ranges]
    team_of = {member: team for team, (_, members) in enumerate(variants) for member in members}
    loads = [Counter[int]() for _ in variants]
    first_open = [0] * len(variants)
    circles: dict[tuple[int, ...], _Circle] = {}
    hops, routes = Counter[int](), defaultdict(list)
    for key, by_team in sorted(wants.items()):
        union = joined(span for ranges in by_team.values() for span in ranges)
        size = length_of(union)
        if sum(len(variants[t][1]) * length_of(r) for t, r in by_team.items()) <= size * _WORTH_SHARING:
            continue
        teams = tuple(by_team)
        rounds = count(max(first_open[team] for team in teams))
        number = next(n for n in rounds if all(loads[team][n] < ROUND_BYTES for team in teams))
        for team in teams:
            loads[team][number] += size
            while loads[team][first_open[team]] >= ROUND_BYTES:
                first_open[team] += 1
        if teams not in circles:
            circles[teams] = _Circle(
                [member for team in teams for member in variants[team][1]], len(circles), rank
            )
        circle = circles[teams]
        circle.turn += 1
        hops[number] = max(hops[number], _depth(len(circle.ranks) - 1))
        if team_of[rank] in by_team:
            routes[number].append(circle.route(key, union, by_team, team_of))
    return [Round(hops[number], routes[number]) for number in sorted(hops)]


class _Circle:
    """Ranks that want the same keys. They take turns as the root of a tree."""

    def __init__(self, ranks: Sequence[int], turn: int, rank: int) -> None:
        self.ranks, self.turn = ranks, turn
        self._index = ranks.index(rank) if rank in ranks else -1

    def route(self, key: Key, union: Ranges, by_team: dict[int, Ranges], team_of: dict[int, int]) -> Route:
        size = len(self.ranks)

        def rank_at(node: int) -> int:
            return self.ranks[(node + self.turn) % size]

        def ranges_at(node: int) -> Ranges:
            return union if node * FAN_OUT + 1 < size else by_team[team_of[rank_at(node)]]

        node = (self._index - self.turn) % size
        below = range(node * FAN_OUT + 1, min((node + 1) * FAN_OUT + 1, size))
        parent = rank_at((node - 1) // FAN_OUT) if node else None
        return Route(key, ranges_at(node), _depth(node), parent, [(rank_at(n), ranges_at(n)) for n in below])


def _depth(node: int) -> int:
    return 1 + _depth((node - 1) // FAN_OUT) if node else 0


def _pass_on(peers: GroupPeers, routes: list[Route], hop: int, held: dict[Key, Parts]) -> None:
    outgoing: list[list[memoryview]] = [[] for _ in range(peers.world_size)]
    incoming: list[list[Route]] = [[] for _ in range(peers.world_size)]
    for route in routes:
        if route.depth == hop - 1:
            for child, ranges in route.children:
                outgoing[child] += [slice_of(held[route.key], *span) for span in ranges]
        elif route.depth == hop and route.parent is not None:
            incoming[route.parent].append(route)
    received = peers.exchange(
        bytearray().join(view for views in outgoing for view in views),
        [sum(map(len, views)) for views in outgoing],
        [sum(length_of(route.ranges) for route in expected) for expected in incoming],
    )
    for data, expected in zip(received, incoming, strict=True):
        for route in expected:
            held[route.key] = []
            for start, stop in route.ranges:
                held[route.key].append((start, data[: stop - start]))
                data = data[stop - start :]
