"""Reads the meshes and layouts that a user types. Nothing typed is ever evaluated."""

from __future__ import annotations

import re

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh

MOST_RANKS = 1 << 17
_LONGEST = 500
_AXIS = re.compile(r"([^\W\d]\w*)=(-?[0-9]+)")


def read_mesh(text: str) -> Mesh:
    """A mesh from its axes, or from a number of data-parallel ranks.

    >>> read_mesh("dp=4, tp=2"), read_mesh("dp=4 x tp=2").size, read_mesh("3")
    (Mesh(dp=4, tp=2), 8, Mesh(dp=3))
    """
    inner = re.sub(r"^(?:pk\.)?Mesh\((.*)\)$", r"\1", _checked(text))
    plain = re.sub(r"\s*[=:]\s*", "=", re.sub(r"['\"{}()]", "", inner))
    # An x after a size is a times sign, unless it starts the name of an axis.
    plain = re.sub(r"(=[0-9]+)(?:\s+[xX]\s+|[xX](?!=))", r"\1 ", plain)
    words = re.split(r"[\s,;×*]+", plain.strip(" ,;"))
    sizes: dict[str, int] = {}
    for word in [f"dp={inner}"] if inner.isdecimal() else words:
        axis = _AXIS.fullmatch(word)
        if axis is None:
            raise ShardingError(f"{word!r} is not an axis with a size. Write a mesh like this: dp=4, tp=2")
        if axis[1] in sizes:
            raise ShardingError(f"The axis {axis[1]!r} comes twice. Give each axis its own name.")
        sizes[axis[1]] = int(axis[2])
    mesh = Mesh(sizes)
    if mesh.size > MOST_RANKS:
        raise ShardingError(f"That mesh has {mesh.size:,} ranks. A typed one may have {MOST_RANKS:,}.")
    return mesh


def read_layout(text: str, mesh: Mesh) -> Layout:
    """A layout from one entry a dim: None, an axis, or axes from outer to inner, as (tp, dp) or tp+dp.

    >>> read_layout("None, (tp, dp)", pk.Mesh(dp=2, tp=2))
    Layout(Mesh(dp=2, tp=2), None, ('tp', 'dp'))
    """
    plain = re.sub(r"['\"]", "", _checked(text)).strip(" ,")
    if plain in ("", "replicated"):
        return Layout(mesh)
    dims: list[tuple[str, ...]] = []
    for entry in map(str.strip, re.split(r",(?![^(]*\))", plain)):
        nested = re.fullmatch(r"\(([^()]*)\)", entry)
        if not nested and not re.fullmatch(r"[^()]+", entry):
            raise ShardingError(
                f"Cannot read the layout {text!r}. Give each dim an axis, None, or axes in brackets, "
                "like this: (tp, dp), None"
            )
        axes = nested[1].replace(",", " ").split() if nested else re.split(r"\s*\+\s*", entry)
        dims.append(() if axes in (["None"], ["none"], ["-"]) else tuple(axes))
    return Layout(mesh, *dims)


def _checked(text: str) -> str:
    if not isinstance(text, str) or len(text) > _LONGEST:
        raise ShardingError(f"Expected a Mesh, a Layout, or their text in at most {_LONGEST} characters.")
    return text.strip()
