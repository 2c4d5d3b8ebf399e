"""How many tokens each rank has sent to each expert."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints, Mesh
from parakit.geometry.text import format_count
from parakit.sharding.parallel.marks import plan_of
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.groups import current_rank, gather_values, group_of

if TYPE_CHECKING:
    import pandas as pd

_TALLY, _REMOTE = "_parakit_tally", "_parakit_remote"


@dataclass(frozen=True, repr=False, eq=False)
class ExpertLoad:
    """Tokens by layer, rank and expert, from `expert_load`. Ranks are in the order of `mesh.ranks`.

    `counts[layer]` has a row for each rank, with the tokens that it sent to each expert. A token that several
    ranks hold counts once. `owners[layer]` has for each expert the ranks that compute it.

    >>> counts, owners, computed = {"moe": np.array([[3, 1], [2, 2]])}, {"moe": ((0,), (1,))}, {"moe": [5, 3]}
    >>> pk.ExpertLoad(pk.Mesh(ep=2), counts, owners, computed)
    <ExpertLoad of 1 layer on Mesh(ep=2): 8 tokens; the busiest rank of a layer has 1.25 times the mean>
    """

    mesh: Mesh
    counts: dict[str, Ints]
    owners: dict[str, tuple[tuple[int, ...], ...]]
    computed: dict[str, Ints]

    def received(self, layer: str) -> Ints:
        """The tokens that each rank has computed."""
        if layer not in self.computed:
            raise ShardingError(f"{layer!r} is no layer of experts. Those are: {', '.join(self.computed)}.")
        return np.asarray(self.computed[layer])

    def to_frame(self) -> pd.DataFrame:
        """One row for each layer, rank and expert, with the tokens that the rank sent to the expert."""
        import pandas as pd

        rows = [
            (layer, self.mesh.ranks[row], expert, int(tokens))
            for layer, counts in self.counts.items()
            for (row, expert), tokens in np.ndenumerate(counts)
        ]
        return pd.DataFrame(rows, columns=["layer", "rank", "expert", "tokens"])

    def __repr__(self) -> str:
        tokens = sum(int(counts.sum()) for counts in self.counts.values())
        text = f"ExpertLoad of {format_count(len(self.counts), 'layer')} on {self.mesh}: {tokens:,} tokens"
        if not tokens:
            return f"<{text}>"
        excess = max(map(self._excess, self.counts))
        return f"<{text}; the busiest rank of a layer has {excess:.2f} times the mean>"

    def _excess(self, layer: str) -> float:
        received, ranks = self.received(layer), {rank for ranks in self.owners[layer] for rank in ranks}
        return float(received.max() * len(ranks) / max(received.sum(), 1))


def expert_load(model: nn.Module, *, reset: bool = False) -> ExpertLoad:
    """The tokens that went to each expert, since `shard` or the last `reset`. Every rank calls this.

    Counting costs nothing: it keeps the sizes that the ranks exchange anyway. `pk.show` draws the result.

    >>> class Mixture(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.experts = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
    ...
    ...     def forward(self, x):
    ...         return torch.cat([self.experts[0](x[:1]), self.experts[1](x[1:])])
    >>> def count():
    ...     model = pk.shard(Mixture(), pk.auto_plan(Mixture(), pk.Mesh(ep=2)))
    ...     model(torch.ones(3, 4))
    ...     return pk.expert_load(model).counts["experts"].tolist()
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(count)[0]
    [[1, 2], [1, 2]]
    """
    if not isinstance(model, nn.Module):
        raise ShardingError(f"expert_load takes a sharded model, not a {type(model).__name__}.")
    plan = next(filter(None, map(plan_of, model.modules())), None)
    tallies = _tallies(model)
    mine = {place: (t.name, t.owners, t.sent, t.computed) for place, t in tallies.items()}
    ranks = sorted(plan.mesh.ranks) if plan else []
    everyone = dict(zip(ranks, gather_values(mine, group_of(ranks)), strict=True)) if plan else {}
    # Under a pipeline a rank has only the layers of its stages.
    layers = {place: found for theirs in everyone.values() for place, found in theirs.items()}
    if plan is None or not layers:
        raise ShardingError(
            f"This {type(model).__name__} has no experts that are spread over ranks. Shard it with "
            "pk.Expertwise, as pk.auto_plan does on a mesh with an axis 'ep'."
        )
    for tally in tallies.values() if reset else ():
        tally.clear()
    load = ExpertLoad(plan.mesh, {}, {}, {})
    for place, (name, owners, sent, _) in sorted(layers.items()):
        rows = [everyone[rank].get(place, (name, owners, sent * 0, 0)) for rank in plan.mesh.ranks]
        load.owners[name] = owners
        load.counts[name], load.computed[name] = (np.array([row[n] for row in rows]) for n in (2, 3))
    return load


def _tallies(model: nn.Module) -> dict[int, Tally]:
    """By their modules' places in the model."""
    return {place: vars(m)[_TALLY] for place, m in enumerate(model.modules()) if _TALLY in vars(m)}


def note_counts(model: nn.Module) -> Callable[[], None]:
    """Returns a function that goes back to the present counts, for a step that runs its batch again."""
    counts = [(tally, tally.sent, tally.computed) for tally in _tallies(model).values()]

    def go_back() -> None:
        for tally, sent, computed in counts:
            tally.sent, tally.computed = sent, computed

    return go_back


class Tally:
    """One rank's counts for one layer."""

    def __init__(self, module: nn.Module, name: str, owners: tuple[tuple[int, ...], ...]) -> None:
        self.name, self.owners = name, owners
        self.clear()
        vars(module)[_TALLY] = self

    def clear(self) -> None:
        self.sent, self.computed = np.zeros(len(self.owners), dtype=np.int64), 0

    def add(self, sent: Ints | int, computed: int) -> None:
        if not in_backward():  # There the same tokens are recomputed.
            self.sent, self.computed = self.sent + sent, self.computed + computed


def is_first_along(mesh: Mesh, axes: list[str]) -> bool:
    """Whether this rank counts for the ranks that hold the same tokens."""
    place = mesh.coordinate(current_rank())
    return not any(place[axis] for axis in axes)


def mark_remote(part: nn.Module) -> None:
    for module in list(part.modules())[1:]:
        vars(module)[_REMOTE] = True


def is_remote(module: nn.Module) -> bool:
    """Whether this module is within an expert, and so runs on the tokens of other ranks."""
    return _REMOTE in vars(module)
