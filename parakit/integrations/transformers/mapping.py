"""Between the tensors that a Hugging Face folder stores and those that its model holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from parakit.checkpoint.formats.converted.recipes import ReadBox, Recipe
from parakit.checkpoint.io.memory import as_raw, as_tensor
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import dtype_name, is_lossless
from parakit.geometry.spec import TensorSpec
from parakit.integrations.transformers import compat
from parakit.integrations.transformers.tracing import trace

Convert = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Match:
    """How stored tensors fill a model.

    `recipes` go by the model's names. `missing` and `unexpected` are what `from_pretrained` would report.
    `excused` are missing too, but the model expects that. Of tied names, one that is stored is enough.
    """

    recipes: dict[str, Recipe]
    missing: list[str]
    excused: list[str]
    unexpected: list[str]
    rules_used: list[Any]


def match(model: PreTrainedModel, stored: Mapping[str, TensorSpec], *, cast: bool, prefix: str = "") -> Match:
    """Matches the tensors whose names start with `prefix` to an unsharded model."""
    wanted = model.state_dict(keep_vars=True)
    routing = compat.route(model, [n.removeprefix(prefix) for n in stored if n.startswith(prefix)], wanted)
    recipes = {
        name: Recipe.copy_of(prefix + source, stored[prefix + source].shape, stored[prefix + source].dtype)
        for name, source in routing.renamed.items()
    }
    for conversion in routing.conversions:
        sources = {prefix + name: stored[prefix + name] for name in conversion.sources}
        # Like from_pretrained, compute in the model's dtype, unless the load will refuse that loss.
        dtype = dtype_name(wanted[conversion.first_target].dtype)
        lossy = [spec.dtype for spec in sources.values() if not cast and not is_lossless(spec.dtype, dtype)]
        convert = partial(_run, conversion, model, prefix)
        try:
            recipes |= recipes_of(convert, sources, lossy[0] if lossy else dtype)
        except (RuntimeError, ValueError, LookupError, AttributeError) as error:
            raise CheckpointError(
                f"Cannot make {conversion.first_target!r} from the {len(sources)} stored tensors such as "
                f"{next(iter(sources))!r}: {error}. One is missing, or they belong to another config."
            ) from None
    filled = {id(wanted[name]): recipe for name, recipe in recipes.items() if name in wanted}
    absent = [name for name, value in wanted.items() if id(value) not in filled]
    missing, unexpected = compat.worth_reporting(model, absent, routing.unplaced.values())
    needed = {id(wanted[name]) for name in missing}
    return Match(
        {name: recipes.get(name, filled[id(value)]) for name, value in wanted.items() if id(value) in filled},
        [name for name in absent if name in missing],
        [name for name in absent if id(wanted[name]) not in needed],
        [name for name, target in routing.unplaced.items() if target in unexpected]
        + [name for name in recipes if name not in wanted],
        routing.rules_used,
    )


def stored_recipes(model: PreTrainedModel, held: Mapping[str, TensorSpec]) -> dict[str, Recipe]:
    """What `save_pretrained` would store for these tensors of a model."""
    return recipes_of(partial(compat.as_stored, model), held, None)


def fresh_values(model: PreTrainedModel, names: Collection[str]) -> dict[str, Tensor]:
    """Initialises these tensors of a meta model in place, on the CPU, as `from_pretrained` would.

    One that no initialiser fills stays on the meta device, and is not in the result.
    """
    if not names:
        return {}
    tensors = {name: model.get_parameter_or_buffer(name) for name in names}
    distinct = {id(tensor): tensor for tensor in tensors.values()}.values()
    for tensor in distinct:
        replace_values(tensor, torch.full(tensor.shape, _unset(tensor), dtype=tensor.dtype, device="cpu"))
    compat.initialise(model, names)
    tensors = {name: model.get_parameter_or_buffer(name) for name in names}
    for tensor in tensors.values():
        is_marked = tensor.dtype != torch.bool and not tensor.is_meta
        if is_marked and (tensor.isnan() | (tensor == _unset(tensor))).any():
            replace_values(tensor, tensor.detach().to("meta"))
    return {name: tensor.detach() for name, tensor in tensors.items() if not tensor.is_meta}


def _unset(tensor: Tensor) -> float:
    """A value that no initialiser would choose. A mask has none, and starts as False."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return False if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max - 2


def replace_values(tensor: Tensor, values: Tensor) -> None:
    """Gives a tensor other values, on any device and of any dtype. It stays the object that ties refer to."""
    if values.device == tensor.device:
        tensor.data = values
        return
    new = (
        torch.nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else values
    )
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)


def _run(
    conversion: compat.Conversion, model: PreTrainedModel, prefix: str, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    return conversion.run(model, {name.removeprefix(prefix): value for name, value in tensors.items()})


def recipes_of(convert: Convert, sources: Mapping[str, TensorSpec], dtype: str | None) -> dict[str, Recipe]:
    """What cannot be moved is computed in `dtype`, from all sources; with None, from its own as they are."""
    recipes, computations = {}, {}
    for name, origin in trace(convert, sources).items():
        if origin.moves:
            recipes[name] = Recipe(origin.shape, origin.dtype, origin.moves)
            continue
        needed = tuple(sources if dtype else sorted(origin.sources))
        if needed not in computations:
            computations[needed] = partial(_compute, convert, {key: sources[key] for key in needed}, dtype)
        recipes[name] = Recipe(origin.shape, dtype or origin.dtype, (), computations[needed], name, needed)
    return recipes


def _compute(
    convert: Convert, sources: Mapping[str, TensorSpec], dtype: str | None, read: ReadBox
) -> dict[str, np.ndarray]:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(getattr(torch, dtype)) if dtype else tensor

    with torch.device("cpu"), torch.no_grad():
        inputs = {
            n: cast(as_tensor(read(n, Box.whole(spec.shape)), spec.dtype)) for n, spec in sources.items()
        }
        return {name: as_raw(cast(value)) for name, value in convert(inputs).items()}
