"""The same global batches on every mesh, with a position that can be saved."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.plan.batches import part_of, place_along, take_rows
from parakit.sharding.plan.options import PlanOptions
from parakit.tensors.compat.loaders import LoaderRun
from parakit.tensors.nested import tensors_in


@dataclass
class _Cursor:
    """An iteration that began after `start` samples of an epoch, and has drawn some batches since."""

    epoch: int
    start: int
    drawn: int = 0
    loader: LoaderRun | None = None


class Sampler:
    """A DataLoader's `batch_sampler`: this rank's rows of global batches that do not depend on the mesh.

    `batch_size` is global. `plan` may also be a Mesh, all of whose ranks bring different rows. Nothing is
    repeated or padded, so the shares of a short last batch differ, and some may have no rows.

    Each loop goes on where the last one stopped, and a finished epoch starts the next. The sampler goes into
    a state as it is, and resumes after the last batch that the DataLoader handed out, on any number of ranks.

    >>> sampler = pk.Sampler(range(5), pk.ShardingPlan(pk.Mesh(dp=1)), batch_size=2, shuffle=False)
    >>> list(sampler), sampler.epoch
    ([[0, 1], [2, 3], [4]], 1)
    """

    def __init__(
        self,
        dataset: Sized,
        plan: PlanOptions | Mesh,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise ShardingError(
                f"Sampler needs a dataset with a length and indices, not a {type(dataset).__name__}. For a "
                "stream, read each global batch on every rank and take plan.share(batch)."
            )
        if not isinstance(plan, PlanOptions | Mesh):
            raise ShardingError(f"Sampler takes a dataset and then a ShardingPlan or a Mesh, not {plan!r}.")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ShardingError(
                f"`batch_size` is the number of rows of all ranks together, not {batch_size!r}."
            )
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise ShardingError(f"`seed` is an integer from 0 to 2**32 - 1, not {seed!r}.")
        if len(dataset) < (batch_size if drop_last else 1):
            raise ShardingError(f"A dataset of {len(dataset)} samples gives no batch of {batch_size}.")
        self._along = (plan, plan.axis_names) if isinstance(plan, Mesh) else (plan.mesh, plan.batch_axes)
        self._size, self._batch_size, self._drop_last = len(dataset), batch_size, drop_last
        self._shuffle, self._seed = bool(shuffle), seed
        self._cursor = _Cursor(0, 0)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._next()[0]

    @property
    def position(self) -> int:
        """How many samples of that epoch the ranks together have had."""
        return self._next()[1]

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch, unless the next batch is in that epoch already. It is optional."""
        if epoch != self.epoch:
            self._cursor = _Cursor(epoch, 0)

    def state_dict(self) -> dict[str, Any]:
        """The position, and what decides the order. It is the same on every rank."""
        # A StatefulDataLoader asks as it orders a batch, and keeps the answer until it hands that one out.
        epoch, position = self._next(counts_prefetched=LoaderRun.calling() is not None)
        order = {"samples": self._size, "shuffle": self._shuffle, "seed": self._seed}
        return {"epoch": epoch, "position": position, **order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the saved position, seed and shuffling. The batch size may have changed."""
        if state["samples"] != self._size:
            raise ShardingError(
                f"The sampler was saved for {state['samples']} samples, but its dataset has {self._size}, "
                "so the position means nothing. Use the same dataset, or leave the sampler out of the load."
            )
        self._shuffle, self._seed = state["shuffle"], state["seed"]
        self._cursor = _Cursor(state["epoch"], state["position"])

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[list[int]]:
        self._cursor = _Cursor(*self._next())  # A loader that is reused is about to forget its count.
        place, loader = place_along(*self._along), LoaderRun.calling()
        if loader is not None:
            loader.wrap_collate(_MaybeEmpty)
        return self._batches(place, loader)

    def _batches(self, place: tuple[int, int], loader: LoaderRun | None) -> Iterator[list[int]]:
        if loader is not None and not loader.is_in_order:
            raise ShardingError(
                "With in_order=False the ranks would mix different global batches. Leave it out."
            )
        cursor = self._cursor = _Cursor(*self._next(), loader=loader)
        # RandomState's numbers are the same in every version of numpy.
        generator = np.random.RandomState([self._seed, cursor.epoch])
        order = generator.permutation(self._size) if self._shuffle else np.arange(self._size)
        for start in self._starts(cursor.start):
            batch = order[start : start + self._batch_size]
            cursor.drawn += 1
            yield batch[part_of(len(batch), *place)].tolist()

    def _starts(self, position: int) -> range:
        return range(position, self._size - (self._batch_size - 1) * self._drop_last, self._batch_size)

    def _next(self, counts_prefetched: bool = False) -> tuple[int, int]:
        cursor = self._cursor
        waiting = 0 if counts_prefetched or cursor.loader is None else cursor.loader.prefetched
        remaining = self._starts(cursor.start)[cursor.drawn - waiting :]
        return (cursor.epoch, remaining[0]) if remaining else (cursor.epoch + 1, 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cursor": _Cursor(*self._next())}


@dataclass
class _MaybeEmpty:
    """Collates no samples too, into a batch with no rows."""

    collate: Callable[[Any], Any]
    dataset: Any

    def __call__(self, samples: Any) -> Any:
        if not isinstance(samples, list) or samples:
            return self.collate(samples)
        sample = self.dataset[0]
        batch = self.collate([sample])
        is_as_given = isinstance(batch, list) and batch[0] is sample
        return self.collate([]) if is_as_given or not tensors_in(batch) else take_rows(batch, slice(0))
