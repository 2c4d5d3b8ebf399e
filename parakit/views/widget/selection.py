"""Checks what the explorer is told to select."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from parakit.errors import ShardingError
from parakit.views.survey import Survey

_KEYS = ("tensor", "side", "rank", "box")


def complete(survey: Survey, selection: Any, open_tensor: str | None = None) -> dict[str, Any]:
    """The selection with all four keys. A name alone selects its tensor; a rank alone, its shards."""
    selection = {"tensor": selection} if isinstance(selection, str) else selection
    if not isinstance(selection, Mapping) or set(selection) - set(_KEYS):
        raise ShardingError(f"A selection is a name, or a dict with some of {_KEYS}, not {selection!r}.")
    given: list[Any] = [selection.get(key) for key in _KEYS]
    tensor, role, rank, box = given
    name = survey.find(open_tensor if tensor is None else tensor)
    if rank is None and box is None:
        return {"tensor": name, "side": None, "rank": None, "box": None}

    sides = {side.role: side for side in survey.scene(name).sides}
    role = role or ("shard" if "shard" in sides else "chunk")
    if role not in sides:
        raise ShardingError(f"The side of {name!r} can be {' or '.join(map(repr, sides))}, not {role!r}.")
    shards, mesh = sides[role].shards, sides[role].spec.layout.mesh
    if box is not None:
        if box not in range(len(shards.boxes)):
            raise ShardingError(f"{name!r} has {len(shards.boxes):,} {role}s, so box cannot be {box!r}.")
        box = int(box)
        holders = shards.holders(box).tolist()
        if rank is not None and rank not in holders:
            raise ShardingError(
                f"Rank {rank!r} does not have {role} {box} of {name!r}. Leave one of them out."
            )
        rank = holders[0] if rank is None else rank
    elif rank not in mesh:
        raise ShardingError(f"Rank {rank!r} is not in {mesh}, where the {role}s of {name!r} lie.")
    return {"tensor": name, "side": role, "rank": int(rank), "box": box}
