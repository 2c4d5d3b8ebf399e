"""A rank's values, packed for the notebook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from parakit.cluster.protocol.shipping import Parcel, Part, pack
from parakit.cluster.rank.solitude import is_alone
from parakit.errors import ParakitError
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.compat.steps import is_freed
from parakit.tensors.describe import is_distributed, local_pieces, spec_of
from parakit.tensors.dtensor import reduce_partial


def pack_value(value: Any, what: str, *, whole: bool = False) -> Parcel:
    return pack(value, what, _parts(whole=whole))


def pack_variables(variables: dict[str, Any]) -> dict[str, Parcel | str]:
    """Each value on its own. Models, optimizers and what cannot leave its process are only described."""
    packed: dict[str, Parcel | str] = {}
    for name, value in variables.items():
        packed[name] = f"<{type(value).__name__}, left on its rank>"
        if not isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            with suppress(ParakitError):
                packed[name] = pack_value(value, repr(name))
    return packed


def _parts(*, whole: bool) -> Callable[[Any], Part | None]:
    """Replaces each distributed tensor by what this rank holds of it."""
    known: dict[int, Part] = {}
    own = functools.partial(torch.Tensor.to, device="cpu", copy=True)  # A view would bring its whole storage.

    def part_of(value: Any) -> Part | None:
        if isinstance(value, torch.Tensor) and is_freed(value):
            raise ParakitError("Cannot pull a tensor whose memory has been freed, as FSDP does after use.")
        if is_alone() and not whole and isinstance(value, torch.Tensor) and hasattr(type(value), "local"):
            return Part(-1, own(value.local))  # type: ignore[attr-defined]  # A split activation would gather.
        if not isinstance(value, torch.Tensor) or not is_distributed(value):
            return None
        if id(value) not in known:
            tensor = reduce_partial(value) if whole else value
            if whole:
                pieces = tuple((box, own(piece)) for box, piece in local_pieces(tensor))
                known[id(value)] = Part(len(known), None, spec_of(tensor), pieces)
            else:
                known[id(value)] = Part(len(known), own(local_tensor(tensor).detach()))
        return known[id(value)]

    return part_of
