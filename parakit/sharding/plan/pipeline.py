"""How a model is cut into stages that run one after another."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Pipeline:
    """Gives each rank along a mesh axis some of the model's blocks.

    >>> pk.Pipeline("pp", microbatches=4).schedule
    '1f1b'
    """

    axis: str
    _: KW_ONLY
    schedule: str = "1f1b"
    microbatches: int | None = None
    cuts: tuple[str, ...] | None = None
    stages_per_rank: int | None = None


@dataclass(frozen=True)
class Stage:
    """Blocks that run in a row, and where they lie."""

    position: int  # Along the pipeline's axis.
    blocks: tuple[str, ...]
