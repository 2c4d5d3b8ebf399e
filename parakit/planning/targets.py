"""Turns what a user gives as a load's target into specs."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.chunks import Source

_RANK_SUFFIX = re.compile(r"@rank(\d+)\Z")


def own_rank(name: str) -> int | None:
    """The rank whose PerRank tensor has this name, if any."""
    found = _RANK_SUFFIX.search(name) if "@rank" in name else None
    return int(found[1]) if found else None


def laid_out(name: str, saved: TensorSpec, layout: Layout) -> TensorSpec | None:
    """A tensor under a layout that is meant for many. With too few dims for it, it is replicated.

    A rank's own tensor stays whole on that rank, and without that rank nobody reads it.
    """
    if (rank := own_rank(name)) is not None:
        own = Layout(Mesh(rank=1).with_ranks([rank]))
        return TensorSpec(saved.shape, saved.dtype, own) if rank in layout.mesh else None
    fits = len(saved.shape) >= layout.min_ndim
    return TensorSpec(saved.shape, saved.dtype, layout if fits else Layout(layout.mesh))


def resolve_target(
    source: Source, target: Layout | Mapping[str, object]
) -> tuple[ModelSpecs, list[str] | None]:
    """The target as flat specs, and the keys that models were placed under (None if there are none)."""
    if isinstance(target, Layout):
        placed = {name: laid_out(name, spec, target) for name, spec in source.tensors.items()}
        return without_gaps(placed, source.ties), None
    if isinstance(target, Mesh):
        raise ShardingError(
            f"A mesh does not say how tensors lie on it. To split their rows, pass "
            f"pk.Layout(pk.{target}, {target.axis_names[0]!r})."
        )
    specs = ModelSpecs.flatten(target)
    if all(isinstance(value, TensorSpec) for value in target.values()):
        return specs, None
    keys = [str(key) for key in target]
    for name, parameter in _followers(source, specs, keys):
        saved, layout = source.tensors[name], specs[parameter].layout
        if saved.shape != specs[parameter].shape:
            layout = Layout(layout.mesh)
        specs[name] = TensorSpec(saved.shape, saved.dtype, layout)
    return specs, keys


def without_gaps(specs: Mapping[str, TensorSpec | None], ties: Mapping[str, str]) -> ModelSpecs:
    """The tensors that `laid_out` has a place for."""
    kept = {name: spec for name, spec in specs.items() if spec is not None}
    return ModelSpecs(kept, ties={alias: name for alias, name in ties.items() if alias in kept})


def _followers(source: Source, specs: ModelSpecs, keys: list[str]) -> list[tuple[str, str]]:
    """The saved optimizer state of the target's parameters, and the parameter of each."""
    found = []
    for name in source.tensors:
        if name in specs or is_under(name, keys):
            continue
        if source.follows:
            candidates = [source.follows.get(name, "")]
        else:
            # Without a record, go by the usual name: <optimizer>.state.<parameter>.<moment>
            inner = name.partition(".state.")[2].rpartition(".")[0]
            candidates = [inner, *(f"{key}.{inner}" for key in keys)]
        found += [(name, parameter) for parameter in candidates if parameter in specs][:1]
    return found


def is_under(name: str, keys: Collection[str]) -> bool:
    return any(name == key or name.startswith(f"{key}.") for key in keys)
