"""Writes the Python that builds what an explorer shows. Names appear only as string literals."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.chunks import Source
from parakit.planning.load_plan import LoadPlan
from parakit.planning.save_plan import SavePlan
from parakit.planning.targets import resolve_target
from parakit.views.subjects import example_shape
from parakit.views.survey import LoadSurvey, Survey

# A number that is a whole part of a dotted name, and that `int` gives back as it is.
_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_COUNTERS = "ijk"
# A name, as text and numbers in turn, and the code of its spec.
_Entry = tuple[Sequence[str], str]


def code_of(survey: Survey) -> str:
    """Code that needs nothing but parakit. It sets `target`, and `plan` unless the subject is a model."""
    if isinstance(survey, LoadSurvey):
        lines = _load_lines(survey.plan)
    else:
        lines = _spec_lines("target", ModelSpecs(survey.specs, ties=survey.ties))
        if survey.source is not None:
            lines += ["", f"plan = {_source_code(survey.source, 'target')}"]
    return "\n".join(["import parakit as pk", "", *lines, ""])


def _load_lines(plan: LoadPlan) -> list[str]:
    source = plan.source
    saved = [*_spec_lines("saved", source.tensors, "saved_"), ""] if isinstance(source, SavePlan) else []
    return [
        *saved,
        *(_one_layout_lines(plan) or _spec_lines("target", plan.target)),
        "",
        f"source = {_source_code(source, 'saved')}",
        f"plan = pk.plan_load(source, target{_keywords(plan.options)})",
    ]


def _source_code(source: Source, specs: str) -> str:
    if isinstance(source, SavePlan):
        whole = [name for name in source.tensors if name in source.whole]
        return f"pk.plan_save({specs}{f', whole={whole!r}' if whole else ''})"
    return f"pk.open_checkpoint({getattr(source, 'path', ...)!r}{_keywords(source._opened_with)})"


def _keywords(options: Mapping[str, object]) -> str:
    return "".join(f", {name}={value!r}" for name, value in options.items())


def _one_layout_lines(plan: LoadPlan) -> list[str] | None:
    """The target as one Layout for every tensor, if that is all there is to it."""
    layouts = (spec.layout for spec in plan.target.values())
    longest = max(layouts, key=lambda layout: layout.min_ndim, default=None)
    if longest is None or not longest.is_regular:
        return None
    uniform = resolve_target(plan.source, longest)[0]
    if (list(uniform.items()), uniform.ties) != (list(plan.target.items()), plan.target.ties):
        return None
    return [f"mesh = {mesh_code(longest.mesh)}", f"target = {_layout_code(longest, 'mesh')}"]


def _spec_lines(variable: str, specs: ModelSpecs, prefix: str = "") -> list[str]:
    layouts = list(dict.fromkeys(spec.layout for spec in specs.values()))
    meshes = _named(f"{prefix}mesh", list(dict.fromkeys(each.mesh for each in layouts if each.is_regular)))
    names = _named(f"{prefix}layout", layouts)
    values = {spec: _spec_code(spec, names) for spec in set(specs.values())}
    return [
        *(f"{name} = {mesh_code(mesh)}" for mesh, name in meshes.items()),
        *(f"{name} = {_layout_code(layout, meshes.get(layout.mesh, ''))}" for layout, name in names.items()),
        f"{variable} = pk.ModelSpecs({f'ties={specs.ties!r}' if specs.ties else ''})",
        *_assignments(variable, [(_NUMBER.split(name), values[spec]) for name, spec in specs.items()]),
    ]


def _named(stem: str, values: Sequence[Any]) -> dict[Any, str]:
    return {value: f"{stem}{place + 1}" if len(values) > 1 else stem for place, value in enumerate(values)}


def _spec_code(spec: TensorSpec, layouts: Mapping[Layout, str]) -> str:
    partial = f", partial={spec.partial!r}" if spec.partial else ""
    return f"pk.TensorSpec({spec.shape}, {spec.dtype!r}, {layouts[spec.layout]}{partial})"


def _assignments(variable: str, entries: Sequence[_Entry], head: tuple[str, ...] = ("",)) -> Iterator[str]:
    """A loop for each run of layers that are alike. The order stays, since a save plan depends on it.

    `head` is the text of the name so far, around the counters of the loops that are open.
    """
    depth = len(head) - 1
    indent = "    " * depth
    for (text, is_numbered), run in groupby(entries, lambda entry: (entry[0][0], len(entry[0]) > 1)):
        if not is_numbered or depth == len(_COUNTERS):
            for parts, value in run:
                yield f"{indent}{variable}[{_key_code(*head[:-1], head[-1] + ''.join(parts))}] = {value}"
            continue
        layers = [
            (int(number), [(parts[2:], value) for parts, value in layer])
            for number, layer in groupby(run, lambda entry: entry[0][1])
        ]
        for body, alike in groupby(layers, lambda layer: layer[1]):
            numbers = tuple(number for number, _ in alike)
            if len(numbers) == 1:
                yield from _assignments(variable, body, (*head[:-1], f"{head[-1]}{text}{numbers[0]}"))
            else:
                yield f"{indent}for {_COUNTERS[depth]} in {_numbers_code(numbers)}:"
                yield from _assignments(variable, body, (*head[:-1], head[-1] + text, ""))


def _key_code(*texts: str) -> str:
    if len(texts) == 1:
        return repr(texts[0])
    first, *rest = (text.replace("{", "{{").replace("}", "}}") for text in texts)
    return "f" + repr(
        first + "".join(f"{{{name}}}{text}" for name, text in zip(_COUNTERS, rest, strict=False))
    )


def _numbers_code(numbers: tuple[int, ...]) -> str:
    first, stop = numbers[0], numbers[-1] + 1
    if len(numbers) != stop - first or numbers != tuple(range(first, stop)):
        return repr(list(numbers))
    return f"range({first}, {stop})" if first else f"range({stop})"


def mesh_code(mesh: Mesh) -> str:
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
