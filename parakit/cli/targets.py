"""Meshes, layouts and renamings, as they are written on a command line."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import TensorSpec


class Placement:
    """The layout of each tensor, from `--mesh`, `--layout` and `--place`."""

    def __init__(self, mesh: str, layout: str | None, places: Sequence[str]) -> None:
        self.mesh = parse_mesh(mesh)
        self._default = (
            Layout(self.mesh, self.mesh.axis_names) if layout is None else parse_layout(self.mesh, layout)
        )
        pairs = [pair_of(place, "--place", "'*.down.weight=-,tp'") for place in places]
        self._rules = {pattern: parse_layout(self.mesh, dims) for pattern, dims in pairs}

    def check(self, names: Sequence[str]) -> None:
        for pattern in self._rules:
            if not any(_matches(name, pattern) for name in names):
                raise ShardingError(
                    f"--place {pattern!r} matches no tensor. `parakit inspect` lists their names."
                )

    def __call__(self, name: str, spec: TensorSpec) -> Layout:
        layout = next(
            (layout for pattern, layout in self._rules.items() if _matches(name, pattern)), self._default
        )
        return layout if layout.min_ndim <= len(spec.shape) else Layout(self.mesh)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


def parse_mesh(text: str) -> Mesh:
    """`dp=2,tp=4`, or a bare number of ranks."""
    parts = [part.partition("=") for part in (f"dp={text}" if text.isdecimal() else text).split(",")]
    axes = {name.strip(): int(size) for name, _, size in parts if size.strip().isdecimal()}
    if len(axes) != len(parts):
        raise ShardingError(f"--mesh takes axes, each once, with their sizes, as in dp=2,tp=4; not {text!r}.")
    return Mesh(axes)


def parse_layout(mesh: Mesh, text: str) -> Layout:
    """For each dim `-` or `None`, an axis, or axes from outer to inner joined by `+`."""
    dims = [dim.strip() for dim in text.split(",")]
    return Layout(mesh, *(None if dim in ("", "-", "None") else tuple(dim.split("+")) for dim in dims))


def describe_layout(spec: TensorSpec) -> str:
    layout = spec.layout
    if not layout.is_regular:
        return f"irregular on {layout.mesh.size:,} ranks"
    if not layout.dims:
        return "whole"
    dims = ",".join("+".join(axes) or "-" for axes in layout.dims)
    return f"{dims} on {','.join(f'{axis}={size}' for axis, size in layout.mesh.axes.items())}"


def pair_of(text: str, option: str, example: str) -> tuple[str, str]:
    left, sign, right = text.rpartition("=")
    if not sign:
        raise ShardingError(f"{option} takes two parts joined by '=', as in {example}; not {text!r}.")
    return left, right
