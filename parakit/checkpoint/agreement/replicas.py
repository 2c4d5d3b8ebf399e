"""Checks that replicas are equal before one of them stands for all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import accumulate, pairwise

import torch
from xxhash import xxh3_64_digest

from parakit.checkpoint.agreement.peers import Peers
from parakit.checkpoint.io.checksums import SUM_BYTES, sum_stream
from parakit.checkpoint.io.tensor_streams import tensor_stream
from parakit.checkpoint.io.workers import threads_for
from parakit.checkpoint.state.outline import PER_RANK_HINT
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.spec import ModelSpecs, TensorSpec, shards_of

_MOST_NAMES_SHOWN = 5
_BLOCK = 1 << 20


class Replicas:
    """The hashes of this rank's replicated boxes. A team is the set of ranks that hold a box."""

    def __init__(
        self, specs: ModelSpecs, pieces: Mapping[str, Mapping[Box, torch.Tensor]], rank: int, threads: int
    ) -> None:
        @cache
        def teams_of(spec: TensorSpec) -> list[tuple[Box, bytes]]:
            shards = shards_of(spec)
            shared = (index for index in shards.held_by(rank).tolist() if shards.replica_counts[index] > 1)
            return [
                (shards.boxes[index], xxh3_64_digest(shards.holders(index).tobytes())) for index in shared
            ]

        self._names: dict[bytes, list[str]] = defaultdict(list)
        tensors = defaultdict(list)
        for name, held in pieces.items():
            for box, team in () if name in specs.buffers else teams_of(specs[name]):
                self._names[team].append(name)
                tensors[team].append(held[box])
        self._sizes = {team: [tensor.nbytes for tensor in held] for team, held in tensors.items()}
        self._sums = {
            team: sum_stream(
                tensor_stream(tensors[team]),
                sizes,
                threads=threads_for(sum(sizes), len(sizes), threads),
                block_of=lambda size: _BLOCK,
            )
            for team, sizes in self._sizes.items()
        }

    def report(self) -> dict[bytes, bytes]:
        """One digest a team, so that rank 0 does not receive tensors times ranks of them."""
        return {team: xxh3_64_digest(sums) for team, sums in self._sums.items()}

    @staticmethod
    def dispute(reports: list[dict[bytes, bytes]]) -> tuple[bytes, int, int] | None:
        """A team and two of its ranks that disagree, if there are any."""
        first_ranks: dict[bytes, int] = {}
        for rank, report in enumerate(reports):
            for team, digest in report.items():
                if reports[first_ranks.setdefault(team, rank)][team] != digest:
                    return team, first_ranks[team], rank
        return None

    def explain(self, peers: Peers, team: bytes, one: int, other: int) -> None:
        """Raises, on every rank, the error that names the tensors behind a dispute."""

        def details() -> list[tuple[str, bytes]] | None:
            if peers.rank not in (one, other):
                return None
            ends = accumulate((-(-size // _BLOCK) * SUM_BYTES for size in self._sizes[team]), initial=0)
            places = zip(self._names[team], pairwise(ends), strict=True)
            return [(name, self._sums[team][start:stop]) for name, (start, stop) in places]

        def judge(reports: list[list[tuple[str, bytes]]]) -> None:
            pairs = zip(reports[one], reports[other], strict=True)
            differing = list({left[0]: None for left, right in pairs if left != right})
            listed = ", ".join(map(repr, differing[:_MOST_NAMES_SHOWN]))
            if len(differing) > _MOST_NAMES_SHOWN:
                listed += f" and {len(differing) - _MOST_NAMES_SHOWN:,} more"
            raise CheckpointError(
                f"Cannot save {listed}: ranks {peers.members[one]} and {peers.members[other]} should hold "
                f"equal copies, but their values differ. {PER_RANK_HINT} If they are parameters, the "
                "replicas have drifted apart or were seeded differently. Nothing was written."
            )

        peers.decide(details, judge)
