"""Scenes as short, deterministic text. It holds no path, file name or address."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

from parakit.geometry.mesh import Ints, Mesh
from parakit.geometry.text import format_bytes, format_count
from parakit.views.scene import Scene, Side, name_layout, name_mesh, name_ranks, name_shape
from parakit.views.survey import Survey

_MOST_LINES = 8


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a name cannot break a line or a terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def join(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def listing(lines: Iterable[str], count: int) -> Iterator[str]:
    """The first few of `count` lines, indented."""
    yield from (f"  {line}" for line in islice(lines, _MOST_LINES))
    if count > _MOST_LINES:
        yield f"  … and {count - _MOST_LINES:,} more"


def mesh_lines(mesh: Mesh) -> Iterator[str]:
    yield f"Mesh {name_mesh(mesh)}: {format_count(mesh.size, 'rank')}"
    places = (", ".join(f"{axis}={at}" for axis, at in mesh.coordinate(rank).items()) for rank in mesh.ranks)
    yield from listing(map("rank {}: {}".format, mesh.ranks, places), mesh.size)


def headline(survey: Survey) -> str:
    facts = ", ".join(f"{value} {what}" for value, what in survey.facts)
    return f"{survey.title}, {' → '.join(survey.meshes)}: {facts}"


def survey_lines(survey: Survey) -> Iterator[str]:
    yield headline(survey)
    if survey.problems:
        yield f"It will not load: {format_count(len(survey.problems), 'problem')}"
        yield from listing(map(str, survey.problems), len(survey.problems))
    for what, series in survey.bytes_by_rank.items():
        yield f"Bytes {what} by rank: {name_series(series)}"


def name_series(series: Ints) -> str:
    if len(series) <= _MOST_LINES:
        return ", ".join(map(format_bytes, series))
    return f"{format_bytes(series.min())} to {format_bytes(series.max())}, most on rank {series.argmax()}"


def tensor_facts(scene: Scene, between: str = ", ") -> str:
    return between.join([name_shape(scene.spec.shape), scene.spec.dtype, format_bytes(scene.spec.nbytes)])


def side_facts(side: Side) -> str:
    layout = side.spec.layout
    return f"{format_count(len(side.shards.boxes), side.role)} · {name_layout(layout)}"


def scene_lines(scene: Scene, *, with_pieces: bool) -> Iterator[str]:
    for side in scene.sides:
        shards, marks = side.shards, "".join(f"; {mark}" for mark in side.marks.values())
        yield f"{side.title}: {side_facts(side)} on {name_mesh(side.spec.layout.mesh)}{marks}"
        count = len(shards.boxes)
        yield from listing(
            (f"{name_ranks(shards.holders(i))}: {shards.boxes[i]}" for i in range(count)), count
        )
    if with_pieces and scene.transfer is not None:
        transfer, (saved, target) = scene.transfer, scene.sides
        count = len(transfer.pieces)
        yield f"Overlaps: {format_count(count, 'piece')}"
        pieces = (
            f"{name_ranks(saved.shards.holders(transfer.chunk_of[i]))} → "
            f"{name_ranks(target.shards.holders(transfer.shard_of[i]))}: "
            f"{transfer.pieces[i]}, {format_bytes(transfer.bytes_needed[i])}"
            for i in range(count)
        )
        yield from listing(pieces, count)
