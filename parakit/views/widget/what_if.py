"""A subject with the edits that were made to its target."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from parakit.errors import ShardingError
from parakit.geometry.box_array import BoxArray
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec, shards_of
from parakit.planning.chunks import Source
from parakit.planning.load_plan import LoadPlan, plan_load
from parakit.planning.save_plan import plan_save
from parakit.planning.targets import laid_out, own_rank, without_gaps
from parakit.views.folding import fold
from parakit.views.subjects import Subject
from parakit.views.survey import main_mesh

# About a gigabyte of arrays. One keystroke should not be able to take a kernel's memory.
_MOST_PIECES = 6_000_000


@dataclass(frozen=True)
class WhatIf:
    """Edits always start from the original target, so that going to a mesh and back loses nothing.

    `layouts` has each edited layout as it was given, with the `mesh` of that moment.
    """

    original: Subject
    mesh: Mesh | None = None
    layouts: Mapping[str, tuple[Layout, Mesh | None]] = field(default_factory=dict)

    @property
    def is_edited(self) -> bool:
        return self.mesh is not None or bool(self.layouts)

    @property
    def specs(self) -> ModelSpecs:
        """The target before any edit. What has none yet is loaded as it lies."""
        if isinstance(self.original, LoadPlan):
            return self.original.target
        if isinstance(self.original, Source):
            return ModelSpecs(self.original.tensors, ties=self.original.ties)
        return self.original

    def with_mesh(self, mesh: Mesh) -> WhatIf:
        return replace(self, mesh=mesh)

    def mesh_for(self, name: str) -> Mesh:
        """The mesh whose axes a layout for this tensor may name."""
        specs = self.specs
        mesh = self.mesh or main_mesh([specs[name]] if name in specs else []) or main_mesh(specs.values())
        if mesh is None:
            raise ShardingError("A layout needs named axes. Enter a target mesh too, such as dp=4.")
        return mesh

    def layers_like(self, name: str) -> tuple[str, ...]:
        """The tensors of this one's shape whose names differ from its name only in numbers."""
        folds = fold({other: spec.shape for other, spec in self.specs.items()})
        return next(folded.names for folded in folds if name in folded.names)

    def with_layout(self, names: Collection[str], layout: Layout) -> WhatIf:
        """Tensors tied to these follow them, and so does their optimizer state."""
        specs, source = self.specs, getattr(self.original, "source", self.original)
        chosen = {specs.ties.get(name, name) for name in names}
        layouts = dict(self.layouts)
        for name, spec in specs.items():
            leader = getattr(source, "follows", {}).get(name, name)
            follows = leader in specs and specs[leader].shape == spec.shape
            if specs.ties.get(name, name) in chosen or (follows and specs.ties.get(leader, leader) in chosen):
                layouts[name] = layout, self.mesh
        return replace(self, layouts=layouts)

    def plan(self) -> LoadPlan:
        specs, original = self.specs, self.original
        moved = cache(_moved)

        @cache
        def respecified(
            own_name: str, spec: TensorSpec, edit: tuple[Layout, Mesh | None] | None
        ) -> TensorSpec | None:
            layout, mesh = edit or (spec.layout, None)
            has_moved = self.mesh is not None and self.mesh != mesh
            return laid_out(own_name, spec, moved(layout, self.mesh) if has_moved else layout)

        # Only the name of a rank's own tensor matters, so equal layers share their work.
        edited = {
            name: respecified("" if own_rank(name) is None else name, spec, self.layouts.get(name))
            for name, spec in specs.items()
        }
        target = without_gaps(edited, specs.ties)
        target.buffers, target.frozen = specs.buffers, specs.frozen
        if isinstance(original, LoadPlan):
            # Names, shapes and dtypes stay, so what matched before (under cast= and keys=) still does.
            stored_names = {name: stored for name, stored in original.stored_names.items() if name in target}
            _check_size(original.source, target, stored_names)
            return LoadPlan(original.source, target, stored_names, original.problems, original.options)
        source = original if isinstance(original, Source) else plan_save(original)
        _check_size(source, target, {name: name for name in target.untied()})
        return plan_load(source, target)


def _moved(layout: Layout, mesh: Mesh) -> Layout:
    """The layout with the axes that `mesh` still has. With nothing to go by, rows over its first axis."""
    shares_axes = not set(layout.mesh.axis_names).isdisjoint(mesh.axis_names)
    if not layout.is_regular or not (shares_axes if layout.dims else layout.mesh.size > 1):
        return Layout(mesh, mesh.axis_names[0])
    return Layout(mesh, *([axis for axis in axes if axis in mesh.axis_names] for axes in layout.dims))


def _check_size(source: Source, target: ModelSpecs, stored_names: Mapping[str, str]) -> None:
    pairs = {(source.chunks(stored).boxes, target[name]) for name, stored in stored_names.items()}
    count = sum(_most_pieces(chunks, shards_of(spec).boxes) for chunks, spec in pairs)
    if count > _MOST_PIECES:
        raise ShardingError(
            f"That target cuts the saved chunks into about {count:,} different pieces, and the explorer "
            f"replans up to {_MOST_PIECES:,}. Split the dims that were split when saving, or use fewer ranks."
        )


def _most_pieces(chunks: BoxArray, shards: BoxArray) -> int:
    cells = 1
    for dim in range(chunks.ndim):
        cells *= len(np.union1d(chunks.offsets[:, dim], shards.offsets[:, dim]))
    return min(cells, len(chunks) * len(shards))
