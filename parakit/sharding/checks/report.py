"""What `check` found."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from parakit.geometry.text import format_count, format_ranks

if TYPE_CHECKING:
    import pandas as pd

Kind = Literal["parameter", "output", "loss", "input gradient", "gradient"]
Verdict = Literal["same", "differs", "not compared"]


class Comparison(NamedTuple):
    """One tensor of the sharded model against the plain model's, on the rank where it is worst."""

    module: str
    kind: Kind
    tensor: str  # A parameter's name, or which of several calls, outputs or inputs it is.
    error: float
    tolerance: float
    verdict: Verdict
    ranks: tuple[int, ...] = ()  # Those on which it differs.
    cause: str = ""

    @property
    def excess(self) -> float:
        return 0.0 if math.isnan(self.error) or math.isinf(self.tolerance) else self.error / self.tolerance

    @property
    def subject(self) -> str:
        module = repr(self.module) if self.module else "the model"
        if self.kind in ("parameter", "gradient"):
            return f"the {'value' if self.kind == 'parameter' else 'gradient'} of {self.tensor!r}"
        if self.kind == "loss":
            return "the loss"
        return f"the {self.kind} of {module}{f' ({self.tensor})' if self.tensor else ''}"


@dataclass(frozen=True, repr=False)
class CheckReport:
    """How a sharded model compares with the plain one. `check` returns the same one on every rank.

    It is true if it is `ok`. Print it for a summary, and draw it with `show`.

    >>> def checked():
    ...     model, plan = torch.nn.Linear(4, 6), pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp")
    ...     return pk.check(model, plan, torch.ones(4, 4), lambda output, batch: output.square().mean())
    >>> with pk.Cluster(2) as cluster:
    ...     report = cluster.run(checked)[0]
    >>> report.to_frame().query("kind == 'gradient'")[["tensor", "verdict"]].values.tolist()
    [['weight', 'same'], ['bias', 'same']]
    """

    comparisons: tuple[Comparison, ...]
    dtype: str
    ranks: int
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether nothing differs by more than its tolerance."""
        return self.difference is None

    @property
    def first(self) -> str | None:
        """The name of the first module that differs, or None. The model itself has the name ''."""
        return None if self.difference is None else self.difference.module

    @property
    def difference(self) -> Comparison | None:
        """The first row of the table that differs, or None."""
        return next((row for row in self.comparisons if row.verdict == "differs"), None)

    def to_frame(self) -> pd.DataFrame:
        """One row a tensor, in the order of a step: parameters, outputs, the loss, and gradients.

        `error` is the norm of the difference over the norm of the plain tensor, on the worst rank.
        """
        import pandas as pd

        return pd.DataFrame(self.comparisons, columns=Comparison._fields).drop(columns="cause")

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        counts = Counter(row.kind for row in self.comparisons if row.verdict != "not compared")
        outputs, gradients = (format_count(counts[kind], kind) for kind in ("output", "gradient"))
        setting = f"in {self.dtype} on {format_count(self.ranks, 'rank')}"
        if (row := self.difference) is None:
            lines = [f"The sharded model is the same {setting}: {outputs}, the loss and {gradients} agree."]
        else:
            wrong = Counter(row.kind for row in self.comparisons if row.verdict == "differs")
            place = f"at {row.module!r}" if row.module else "in the model's own code"
            lines = [
                f"The sharded model differs {setting}, first {place}.",
                f"On {format_ranks(row.ranks)}, {row.subject} is off by {row.error:.2g} of its norm, where "
                f"rounding explains {row.tolerance:.2g}.",
                row.cause,
                f"{wrong['output']} of {outputs} and {wrong['gradient']} of {gradients} differ.",
            ]
        return "\n".join(line for line in (*lines, *self.notes) if line)
