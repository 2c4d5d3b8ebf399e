"""Putting together what the ranks send back."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from parakit.cluster.protocol.shipping import Parcel, Part, unpack
from parakit.errors import ParakitError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec


def local_value(parcel: Parcel) -> Any:
    """One rank's value, with its own part of each distributed tensor."""
    return unpack(parcel, lambda part: part.local)


def whole_value(parcels: list[Parcel]) -> Any:
    """The first rank's value, with each distributed tensor assembled from all ranks' pieces."""
    import torch

    found: list[dict[int, Part]] = [{} for _ in parcels]
    wholes: dict[int, torch.Tensor] = {}

    def start_whole(part: Part) -> torch.Tensor:
        assert part.spec is not None
        found[0][part.serial] = part
        if part.serial not in wholes:
            wholes[part.serial] = torch.empty(part.spec.shape, dtype=getattr(torch, part.spec.dtype))
        return wholes[part.serial]

    value = unpack(parcels[0], start_whole)
    for parcel, parts in zip(parcels[1:], found[1:], strict=True):
        unpack(parcel, lambda part, parts=parts: parts.setdefault(part.serial, part).local)  # type: ignore[misc]
    what, layouts = parcels[0].what, [[part.spec for part in parts.values()] for parts in found]
    if any(specs != layouts[0] for specs in layouts):
        raise ParakitError(f"Cannot assemble {what}: the ranks hold different DTensors under that name.")
    for index, whole in wholes.items():
        pieces = {box: piece for parts in found for box, piece in parts[index].pieces}
        if sum(box.numel for box in pieces) != whole.numel():
            raise ParakitError(f"Cannot assemble {what}: these ranks hold only part of it. Leave out ranks=.")
        for box, piece in pieces.items():
            whole[box.slices] = piece
    return value


def merge_specs(by_rank: list[ModelSpecs]) -> ModelSpecs:
    """All ranks' specs as one. A plain tensor that only some ranks have is shown on just those."""
    holders: dict[str, dict[int, TensorSpec]] = defaultdict(dict)
    for rank, specs in enumerate(by_rank):
        for name, spec in specs.items():
            holders[name][rank] = spec
    merged = {}
    for name, held in holders.items():
        first, spec = next(iter(held.items()))
        for rank, other in held.items():
            if other != spec:
                raise ParakitError(
                    f"The ranks disagree on {name!r}: rank {first} has {spec}, but rank {rank} has {other}. "
                    "Ask for a part that they share, or use pull() for each rank's own."
                )
        mesh = spec.layout.mesh
        if spec.layout == Layout(mesh) and set(held) < set(mesh.ranks):
            spec = TensorSpec(spec.shape, spec.dtype, Layout(Mesh(ranks=len(held)).with_ranks(held)))
        merged[name] = spec
    return ModelSpecs(
        merged,
        ties={alias: name for specs in by_rank for alias, name in specs.ties.items()},
        buffers=[name for specs in by_rank for name in specs.buffers],
        frozen=[name for specs in by_rank for name in specs.frozen],
    )
