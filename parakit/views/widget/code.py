"""Writes the Python that builds a target."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterator, Mapping

from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.chunks import Source
from parakit.planning.targets import resolve_target
from parakit.views.folding import Fold, fold
from parakit.views.subjects import example_shape


def target_code(specs: ModelSpecs, source: Source | None) -> str:
    """Code that needs nothing but parakit, and sets `target`. Names appear only as string literals."""
    layouts = list(dict.fromkeys(spec.layout for spec in specs.values()))
    longest = max(layouts, key=lambda layout: layout.min_ndim, default=None)
    if source is not None and longest is not None and longest.is_regular:
        uniform = resolve_target(source, longest)[0]
        if uniform == specs and uniform.ties == specs.ties:
            return _wrap([f"mesh = {_mesh_code(longest.mesh)}", f"target = {_layout_code(longest, 'mesh')}"])

    meshes = list(dict.fromkeys(layout.mesh for layout in layouts if layout.is_regular))
    mesh_names = {
        mesh: f"mesh{place + 1}" if len(meshes) > 1 else "mesh" for place, mesh in enumerate(meshes)
    }
    names = {layout: f"layout{place + 1}" for place, layout in enumerate(layouts)}
    lines = [f"{name} = {_mesh_code(mesh)}" for mesh, name in mesh_names.items()]
    lines += [
        f"{name} = {_layout_code(layout, mesh_names.get(layout.mesh, ''))}" for layout, name in names.items()
    ]
    lines += ["", f"target = pk.ModelSpecs({f'ties={specs.ties!r}' if specs.ties else ''})"]
    return _wrap([*lines, *_assignments(specs, names)])


def _wrap(lines: list[str]) -> str:
    return "\n".join(["import parakit as pk", "", *lines, "", "# plan = pk.plan_load(source, target)", ""])


def _assignments(specs: ModelSpecs, layouts: Mapping[Layout, str]) -> Iterator[str]:
    def value(spec: TensorSpec) -> str:
        return f"pk.TensorSpec({spec.shape}, {spec.dtype!r}, {layouts[spec.layout]})"

    open_loops: list[str] = []
    for folded in fold(specs):
        loops, key = _loops(folded)
        if loops != open_loops:
            yield from ("    " * depth + loop for depth, loop in enumerate(loops))
        open_loops = loops
        for name in [key] if loops else map(repr, folded.names):
            yield f"{'    ' * len(loops)}target[{name}] = {value(specs[folded.names[0]])}"


def _loops(folded: Fold) -> tuple[list[str], str]:
    """The `for` lines that run through a fold's names, and the f-string of a name. None, if it has gaps."""
    counters = [part for part in folded.parts if isinstance(part, tuple)]
    if math.prod(map(len, counters)) != len(folded.names) or len(counters) > 3:
        return [], ""
    loops = [
        f"for {name} in {_numbers_code(numbers)}:" for name, numbers in zip("ijk", counters, strict=False)
    ]
    fields = iter(("{i}", "{j}", "{k}"))
    words = (
        part.replace("{", "{{").replace("}", "}}") if isinstance(part, str) else next(fields)
        for part in folded.parts
    )
    return loops, f"f{'.'.join(words)!r}"


def _numbers_code(numbers: tuple[int, ...]) -> str:
    first, stop = numbers[0], numbers[-1] + 1
    if len(numbers) != stop - first or numbers != tuple(range(first, stop)):
        return repr(list(numbers))
    return f"range({first}, {stop})" if first else f"range({stop})"


def _mesh_code(mesh: Mesh) -> str:
    plain = all(axis.isidentifier() and axis.isascii() and not keyword.iskeyword(axis) for axis in mesh.axes)
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.axes.items()) if plain else repr(mesh.axes)
    return f"pk.Mesh({axes})" + ("" if mesh.in_default_order else f".with_ranks({_numbers_code(mesh.ranks)})")


def _layout_code(layout: Layout, mesh_name: str) -> str:
    if layout.is_regular:
        dims = [repr(axes[0] if len(axes) == 1 else axes or None) for axes in layout.dims]
        return f"pk.Layout({', '.join([mesh_name, *dims])})"
    shape, lines = example_shape(layout), ["pk.Layout.from_boxes({"]
    for rank in layout.mesh.ranks:
        boxes = (f"pk.Box({box.offsets}, {box.sizes})" for box in layout.boxes(shape, rank))
        lines.append(f"    {rank}: [{', '.join(boxes)}],")
    return "\n".join([*lines, "})"])
