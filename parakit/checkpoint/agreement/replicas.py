"""Checks that replicas are equal before one of them stands for all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import torch
from xxhash import xxh3_64_digest

from parakit.checkpoint.agreement.peers import Peers
from parakit.checkpoint.formats.native.data_file import sum_stream
from parakit.checkpoint.io.fetching import SUM_BYTES
from parakit.checkpoint.io.memory import stream_of
from parakit.checkpoint.state.outline import PER_RANK_HINT
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.spec import ModelSpecs, TensorSpec, shards_of

_MOST_NAMES_SHOWN = 5


class Replicas:
    """The hashes of this rank's replicated boxes. A team is the set of ranks that hold a box."""

    def __init__(
        self, specs: ModelSpecs, pieces: Mapping[str, Mapping[Box, torch.Tensor]], rank: int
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
        self._sums = {
            team: sum_stream(stream_of(held), [tensor.nbytes for tensor in held], lambda size: size)
            for team, held in tensors.items()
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

        def details() -> tuple[list[str], bytes] | None:
            return (self._names[team], self._sums[team]) if peers.rank in (one, other) else None

        def judge(reports: list[tuple[list[str], bytes]]) -> None:
            (names, left), (_, right) = reports[one], reports[other]
            places = [slice(at * SUM_BYTES, (at + 1) * SUM_BYTES) for at in range(len(names))]
            differing = list({n: None for n, at in zip(names, places, strict=True) if left[at] != right[at]})
            listed = ", ".join(map(repr, differing[:_MOST_NAMES_SHOWN]))
            if len(differing) > _MOST_NAMES_SHOWN:
                listed += f" and {len(differing) - _MOST_NAMES_SHOWN:,} more"
            raise CheckpointError(
                f"Cannot save {listed}: ranks {one} and {other} should hold equal copies, but their values "
                f"differ. {PER_RANK_HINT} If they are parameters, the replicas have drifted apart or were "
                "seeded differently. Nothing was written."
            )

        peers.decide(details, judge)
