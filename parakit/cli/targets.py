"""Meshes, layouts and renamings, as they are written on a command line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from parakit.checkpoint.tools.contents import matches
from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.spec import TensorSpec
from parakit.planning.targets import laid_out
from parakit.views.widget.entries import read_layout, read_mesh


class Placement:
    """The layout of each tensor, from `--mesh`, `--layout` and `--place`."""

    def __init__(self, mesh: str, layout: str | None, places: Sequence[str]) -> None:
        self.mesh = read_mesh(mesh)
        self._default = (
            Layout(self.mesh, self.mesh.axis_names) if layout is None else read_layout(layout, self.mesh)
        )
        pairs = [pair_of(place, "--place", "'*.down.weight=None,tp'") for place in places]
        self._rules = {pattern: read_layout(dims, self.mesh) for pattern, dims in pairs}
        self._follows: Mapping[str, str] = {}

    def fit(self, names: Sequence[str], follows: Mapping[str, str]) -> None:
        """Checks the patterns against a checkpoint's names, and notes whose optimizer state is which."""
        self._follows = follows
        for pattern in self._rules:
            if not any(matches(name, pattern) for name in names):
                raise ShardingError(
                    f"--place {pattern!r} matches no tensor. `parakit inspect` lists their names."
                )

    def rule_for(self, name: str) -> Layout:
        """The layout that the options give this name, whether or not its tensor has the dims for it."""
        # Optimizer state that has no rule of its own goes where its parameter does.
        names = (name, self._follows.get(name, name))
        found = (layout for own in names for pattern, layout in self._rules.items() if matches(own, pattern))
        return next(found, self._default)

    def __call__(self, name: str, spec: TensorSpec) -> Layout:
        placed = laid_out(name, spec, self.rule_for(name))
        return Layout(self.mesh) if placed is None else placed.layout


def describe_layout(spec: TensorSpec) -> str:
    layout = spec.layout
    if not layout.is_regular:
        return f"irregular on {layout.mesh.size:,} ranks"
    if not layout.dims:
        return "whole"
    dims = ",".join(
        f"({','.join(axes)})" if len(axes) > 1 else "".join(axes) or "None" for axes in layout.dims
    )
    return f"{dims} on {','.join(f'{axis}={size}' for axis, size in layout.mesh.axes.items())}"


def pair_of(text: str, option: str, example: str) -> tuple[str, str]:
    left, sign, right = text.rpartition("=")
    if not sign:
        raise ShardingError(f"{option} takes two parts joined by '=', as in {example}; not {text!r}.")
    return left, right
