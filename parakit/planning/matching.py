"""Matches the tensors that a load wants with those that were saved."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from parakit.geometry.dtypes import is_lossless
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.chunks import Source
from parakit.planning.targets import is_under, own_rank

# Looking for a similar name takes time in proportion to all names, so only the first problems get a hint.
_MOST_HINTS = 20


class Problem(NamedTuple):
    """One reason why a checkpoint does not fit a target."""

    kind: Literal["missing", "unexpected", "shape", "dtype", "type", "value"]
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.name!r} {self.detail}"


def match(
    source: Source, target: ModelSpecs, keys: Collection[str] | None, cast: bool
) -> tuple[dict[str, str], list[Problem]]:
    """The stored name for each target name that is to be read, and everything that does not fit.

    A tied tensor needs only one of its names to have been saved, and is read once for each tensor that
    its names were stored as. Only saved names under `keys` can be unexpected, and no rank's own.
    """
    saved = source.tensors
    stored: dict[str, str] = {}
    problems: list[Problem] = []
    seen = set()
    for name, spec in target.items():
        if name in saved:
            pair = (target.ties.get(name, name), source.ties.get(name, name))
            misfits = list(_misfits(name, saved[name], spec, cast))
            problems += misfits
            if not misfits and pair not in seen:
                stored[name] = pair[1]
            seen.add(pair)

    found = {first_name for first_name, _ in seen}
    missing = [name for name in target.untied() if name not in found]
    spare = [name for name in saved if name not in target]
    for count, name in enumerate(missing):
        near = similar_name(name, spare) if count < _MOST_HINTS else None
        hint = f"; did you mean {near!r}?" if near else ""
        problems.append(Problem("missing", name, f"is not in the checkpoint{hint}"))
    used = {stored_name for _, stored_name in seen}
    problems += [
        Problem("unexpected", name, "is in the checkpoint but not in the target")
        for name in spare
        if source.ties.get(name, name) not in used and (keys is None or is_under(name, keys))
        if own_rank(name) is None
    ]
    return stored, problems


def _misfits(name: str, saved: TensorSpec, wanted: TensorSpec, cast: bool) -> Iterator[Problem]:
    if saved.shape != wanted.shape:
        yield Problem("shape", name, f"was saved with shape {saved.shape}, but the target has {wanted.shape}")
    if not cast and not is_lossless(saved.dtype, wanted.dtype):
        detail = f"was saved as {saved.dtype}, but the target is {wanted.dtype}; pass cast=True to convert it"
        yield Problem("dtype", name, detail)


def similar_name(name: str, candidates: list[str]) -> str | None:
    """The candidate that differs from `name` only by a prefix, or else one that is spelled much like it."""
    prefixed = (other for other in candidates if other.endswith(f".{name}") or name.endswith(f".{other}"))
    if other := next(prefixed, None):
        return other
    leaf = name.rpartition(".")[2]
    likely = sorted(candidates, key=lambda other: (not other.endswith(leaf), abs(len(other) - len(name))))
    return next(iter(difflib.get_close_matches(name, likely[:300], n=1, cutoff=0.7)), None)
