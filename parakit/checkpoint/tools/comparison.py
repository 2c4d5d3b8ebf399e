"""Compares the values of two checkpoints, whatever their formats and layouts."""

from __future__ import annotations

import io
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from parakit.checkpoint.formats.checkpoint import Checkpoint
from parakit.checkpoint.formats.elements import Tally, as_numbers
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.io.streams import slabs
from parakit.checkpoint.opening import open_backend
from parakit.checkpoint.stores.storage import PathLike
from parakit.checkpoint.tools.contents import Contents, Patterns, require_matches
from parakit.checkpoint.tree.nodes import SEQUENCES, Foreign, Stored, TorchValue, describe
from parakit.checkpoint.tree.renaming import Rename
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.text import format_count

if TYPE_CHECKING:
    import pandas as pd

_SIDES = ("first", "second")
_SLAB_ELEMENTS = 1 << 20
_MOST_LINES = 20


@dataclass(frozen=True)
class Difference:
    """One entry that differs. The numbers are those of a tensor whose elements were compared."""

    name: str
    kind: Literal["only in first", "only in second", "shape", "dtype", "elements", "value"]
    detail: str = ""
    differing: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None

    def __str__(self) -> str:
        return f"{self.name!r}: {self.detail or self.kind}"


@dataclass(frozen=True)
class NonFinite:
    """A tensor with NaN or infinity, in the "first" or "second" checkpoint."""

    name: str
    checkpoint: str
    nan: int
    inf: int

    def __str__(self) -> str:
        return f"{self.name!r}: {self.nan:,} NaN and {self.inf:,} infinite in the {self.checkpoint}"


@dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` found: `differences`, and the tensors that are `non_finite` on either side.

    A difference has a `name`, a `kind`, a `detail` in words and, for a tensor whose elements were compared,
    how many are `differing`, with `max_abs` and `max_rel`. `tensor_count` and `value_count` say how many
    entries both checkpoints have.

    >>> pk.save("ckpt", {"w": torch.tensor([1.0, torch.inf])})
    >>> result = pk.diff("ckpt", "ckpt")
    >>> result.same, result.non_finite[0]
    (True, NonFinite(name='w', checkpoint='first', nan=0, inf=1))
    """

    differences: tuple[Difference, ...]
    non_finite: tuple[NonFinite, ...]
    tensor_count: int
    value_count: int

    @property
    def same(self) -> bool:
        """Whether nothing differs. NaN equals NaN in the same place."""
        return not self.differences

    @property
    def summary(self) -> str:
        """The verdict in one line."""
        verdict = "The same" if self.same else format_count(len(self.differences), "difference")
        tensors, values = format_count(self.tensor_count, "tensor"), format_count(self.value_count, "value")
        return f"{verdict}; compared {tensors} and {values}."

    def to_frame(self) -> pd.DataFrame:
        """One row a difference."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.differences), columns=list(Difference.__annotations__))

    def __bool__(self) -> bool:
        raise TypeError("A Diff is neither true nor false. Ask for .same or .differences.")

    def __repr__(self) -> str:
        lines = [self.summary]
        for found in (self.differences, self.non_finite):
            hidden = len(found) - _MOST_LINES
            lines += [*map(str, found[:_MOST_LINES]), *[f"and {hidden:,} more"] * (hidden > 0)]
        return "\n  ".join(lines)


def diff(
    first: PathLike | Checkpoint,
    second: PathLike | Checkpoint,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    check_dtype: bool = True,
    only: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    progress: bool | None = None,
) -> Diff:
    """Compares two checkpoints of any formats and layouts, a few megabytes at a time, without processes.

    Elements a and b are the same if |a - b| <= atol + rtol * |b|. `rename` applies to the first checkpoint,
    as in `load`; `only` and `exclude` then choose among the names of both, as in `convert`. A further name
    of a tied tensor may be missing on one side, as it is in Hugging Face folders.

    >>> pk.save("ckpt", {"w": torch.tensor([1.0, 2.0]), "step": 7})
    >>> torch.save({"w": torch.tensor([1.0, 2.5]), "step": 7}, "state.pt")
    >>> pk.diff("ckpt", "state.pt")
    1 difference; compared 1 tensor and 1 value.
      'w': 1 of 2 elements differ, by up to 0.5 (relative 0.2)
    >>> pk.diff("ckpt", "state.pt", atol=0.5).same
    True
    """
    if not (rtol >= 0 and atol >= 0):
        raise CheckpointError(f"rtol and atol must be zero or more, not {rtol} and {atol}.")
    contents = [Contents(open_backend(path)) for path in (first, second)]
    if rename is not None:
        contents[0].rename(rename)
    used = contents[0].narrow(only, exclude) | contents[1].narrow(only, exclude)
    require_matches(only, exclude, used, contents[1].checkpoint)
    a, b = map(_Side, contents, _SIDES)
    differences: list[Difference] = []
    tensors = values = 0
    total = sum(
        side.specs[leaf.name].nbytes
        for side in (a, b)
        for leaf in side.leaves.values()
        if isinstance(leaf, Stored)
    )
    for side in (a, b):
        side.compared = set(filter(None, map(side.stored_as, a.leaves.keys() & b.leaves.keys())))
        in_order = (side.leaves.get(name) for name in a.leaves | b.leaves)
        names = [leaf.name for leaf in in_order if isinstance(leaf, Stored)]
        side.contents.expect([(name, Box.whole(side.specs[name].shape)) for name in names])
    with Progress("Comparing", total, progress) as bar:
        for name in a.leaves | b.leaves:
            present = [side for side in (a, b) if name in side.leaves]
            stored = [side for side in present if isinstance(side.leaves[name], Stored)]
            if len(stored) == 2:
                tensors += 1
                found = _compare_tensors(name, a, b, Tally(rtol, atol), check_dtype, bar)
            else:
                for side in stored:
                    _scan(name, [side], None, bar)
                values += len(present) == 2
                found = _compare_values(name, a, b) if len(present) == 2 else _lone(name, present[0], a)
            differences += [found] if found else []
    for side in (a, b):
        side.contents.check_what_was_read()
    return Diff(tuple(differences), (*a.non_finite, *b.non_finite), tensors, values)


class _Side:
    def __init__(self, contents: Contents, label: str) -> None:
        self.contents, self.label = contents, label
        self.specs, self.leaves = contents.specs(), contents.flat()
        self.non_finite: list[NonFinite] = []
        self.compared: set[str] = set()
        """The stored names of the tensors that the other side has a name for too."""

    def stored_as(self, name: str) -> str | None:
        leaf = self.leaves[name]
        return self.specs.ties.get(leaf.name, leaf.name) if isinstance(leaf, Stored) else None


def _lone(name: str, side: _Side, a: _Side) -> Difference | None:
    if side.stored_as(name) in side.compared:  # A further name of a tied tensor.
        return None
    return Difference(name, "only in first" if side is a else "only in second")


def _compare_tensors(
    name: str, a: _Side, b: _Side, tally: Tally, check_dtype: bool, bar: Progress
) -> Difference | None:
    left, right = (side.specs[side.leaves[name].name] for side in (a, b))
    if left.shape != right.shape:
        _scan(name, [a], None, bar)
        _scan(name, [b], None, bar)
        return Difference(name, "shape", f"shape {left.shape} against {right.shape}")
    _scan(name, [a, b], tally, bar)
    mistyped = check_dtype and left.dtype != right.dtype
    if not mistyped and not tally.differing:
        return None
    detail = f"{left.dtype} against {right.dtype}; " * mistyped + tally.describe(left.numel)
    return Difference(
        name, "dtype" if mistyped else "elements", detail, tally.differing, tally.max_abs, tally.max_rel
    )


def _scan(name: str, sides: list[_Side], tally: Tally | None, bar: Progress) -> None:
    """Reads a tensor on these sides, counting what is not finite and feeding the tally."""
    names = [side.leaves[name].name for side in sides]
    counts = np.zeros((len(sides), 2), np.int64)
    for box in slabs(Box.whole(sides[0].specs[names[0]].shape), 1, _SLAB_ELEMENTS):
        parts = []
        for index, (side, stored) in enumerate(zip(sides, names, strict=True)):
            raw = side.contents.read(stored, box)
            parts.append(part := as_numbers(raw, side.specs[stored].dtype))
            if part.dtype.kind in "fc" and not np.isfinite(part).all():
                counts[index] += np.count_nonzero(np.isnan(part)), np.count_nonzero(np.isinf(part))
            bar.add(raw.nbytes)
        if tally:
            tally.add(*parts)
    for side, (nan, inf) in zip(sides, counts.tolist(), strict=True):
        if nan or inf:
            side.non_finite.append(NonFinite(name, side.label, nan, inf))


def _compare_values(name: str, a: _Side, b: _Side) -> Difference | None:
    left, right = a.leaves[name], b.leaves[name]
    return (
        None if _equal(left, right) else Difference(name, "value", f"{_shown(left)} against {_shown(right)}")
    )


def _equal(a: Any, b: Any) -> bool:
    """As `==`, but NaN equals NaN, and formats may differ on lists and tuples."""
    if any(isinstance(value, Foreign) and value.content is None for value in (a, b)):
        return False
    a, b = _plain(a), _plain(b)
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, SEQUENCES) and isinstance(b, SEQUENCES):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.shape(a) == np.shape(b) and _equal(np.asarray(a).tolist(), np.asarray(b).tolist())
    return bool(a == b or (a != a and b != b))


def _plain(value: Any) -> Any:
    if isinstance(value, Foreign):
        return value.content
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if isinstance(value, np.generic):
        return value.item()
    return value.numpy() if hasattr(value, "numpy") else value


def _shown(value: Any) -> str:
    if isinstance(value, Stored):
        return "a tensor"
    if isinstance(value, Foreign):
        return f"a {describe(value)}" + " that cannot be read" * (value.content is None)
    text = repr(value.value if isinstance(value, TorchValue) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."
