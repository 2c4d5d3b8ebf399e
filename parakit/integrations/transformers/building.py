"""Builds the model of a Hugging Face folder on the meta device, as `from_pretrained` does."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from parakit.checkpoint.formats.converted.reader import ConvertedCheckpoint
from parakit.checkpoint.formats.elements import is_float
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.io.streams import slabs
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import dtype_name
from parakit.geometry.text import format_count
from parakit.integrations.transformers import compat
from parakit.integrations.transformers.mapping import Match, fresh_values, match, replace_values

_MOST_NAMES_SHOWN = 6


def build(model_class: Any, config: Any, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """On the meta device, with float32 for the tensors that must have it."""
    model = compat.build_on_meta(model_class, config, dtype, **options)
    for name in compat.kept_in_float32(model, dtype):
        tensor = model.get_parameter_or_buffer(name)
        replace_values(tensor, tensor.detach().float())
    return model


def model_for(
    stored: Backend,
    config: Any,
    model_class: Any,
    dtype: Any,
    options: Mapping[str, Any],
    *,
    resize: bool,
    trust_remote_code: bool,
) -> tuple[PreTrainedModel, Match]:
    """A model that is on meta where `stored` has values for it, and initialised elsewhere."""
    if getattr(config, "quantization_config", None):
        raise CheckpointError(
            f"{stored.path} is quantized, and parakit shards only plain tensors. Use the unquantized model, "
            "or dequantize it with transformers and save that."
        )
    dtype = _dtype_of(dtype, config, stored)
    model_class = model_class or _declared_class(config, stored, trust_remote_code)
    if not issubclass(model_class, PreTrainedModel):
        options = {**options, "trust_remote_code": trust_remote_code}
    model = build(model_class, config, dtype, **options)
    found = match(model, stored.tensors, cast=True)
    if not found.recipes:
        raise CheckpointError(
            f"No tensor of {stored.path}, such as {next(iter(stored.tensors), None)!r}, has a place in a "
            f"{type(model).__name__}. Pass the right model_class, or check its config."
        )
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    resized = [name for name, recipe in found.recipes.items() if recipe.shape != shapes[name]]
    if resized and not resize:
        raise CheckpointError(
            f"{resized[0]!r} has the shape {found.recipes[resized[0]].shape} in {stored.path}, but "
            f"{shapes[resized[0]]} in the model. Check the config, or pass ignore_mismatched_sizes=True to "
            f"initialise {_listed(resized)} anew."
        )
    for name in resized:
        del found.recipes[name]
    _untie_what_differs(model, ConvertedCheckpoint(stored, found.recipes))

    tensors = model.state_dict(keep_vars=True)
    filled = {id(tensors[name]) for name in found.recipes}
    new = [name for name, value in tensors.items() if id(value) not in filled]
    computed = [name for name, value in model.named_buffers() if name not in tensors and value.is_meta]
    values = fresh_values(model, new + computed)
    if unset := [name for name in new if name not in values]:
        raise CheckpointError(
            f"{stored.path} lacks {_listed(unset)}, for which a {type(model).__name__} has no initialiser. "
            "Pass the model_class that it was saved from."
        )
    if fresh := found.missing + resized:
        warnings.warn(
            f"{stored.path} has no values for {_listed(fresh)}: train them before use.", stacklevel=1
        )
    if found.unexpected:
        warnings.warn(f"A {type(model).__name__} does not use {_listed(found.unexpected)}.", stacklevel=1)
    compat.remember_rules(model, found.rules_used)
    return model, found


def _declared_class(config: Any, stored: Backend, trust_remote_code: bool) -> Any:
    for name in config.architectures or ():
        autos = [a for a, code in getattr(config, "auto_map", {}).items() if code.endswith(f".{name}")]
        if autos and trust_remote_code:
            return getattr(transformers, autos[0])
        if hasattr(transformers, name):
            return getattr(transformers, name)
    raise CheckpointError(
        f"The config of {stored.path} names no class that transformers has (architectures="
        f"{config.architectures}). Pass one, such as model_class=transformers.AutoModelForCausalLM."
    )


def _dtype_of(dtype: Any, config: Any, stored: Backend) -> torch.dtype:
    if dtype is None or dtype == "auto":
        floats = (
            spec.dtype for spec in stored.tensors.values() if is_float(spec.dtype) and spec.itemsize > 1
        )
        dtype = config.dtype or next(floats, "float32")
    if dtype_name(dtype) not in ("float16", "bfloat16", "float32", "float64"):
        raise CheckpointError(f"dtype is 'auto', or a floating-point type of 16 bits or more, not {dtype}.")
    return getattr(torch, dtype_name(dtype))


def _untie_what_differs(model: PreTrainedModel, stored: Backend) -> None:
    """A folder may have different values for two names that its config ties. Then both count."""
    first_names: dict[int, str] = {}
    tensors, ties = model.state_dict(keep_vars=True), compat.declared_ties(model)
    for name in sorted(stored.tensors, key=lambda name: name in ties):
        first = first_names.setdefault(id(tensors[name]), name)
        if not _are_equal(stored, first, name):
            owner, _, attribute = name.rpartition(".")
            own = nn.Parameter(torch.empty_like(tensors[name]), tensors[name].requires_grad)
            setattr(model.get_submodule(owner), attribute, own)
            compat.forget_tie(model, name)


def _are_equal(stored: Backend, one: str, other: str) -> bool:
    if stored.ties.get(one, one) == stored.ties.get(other, other):
        return True
    spec, read = stored.tensors[one], stored.read_raw
    return spec.dtype == stored.tensors[other].dtype and all(
        np.array_equal(read(one, box=box), read(other, box=box))
        for box in slabs(Box.whole(spec.shape), spec.itemsize)
    )


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(map(repr, names[:_MOST_NAMES_SHOWN])) + (
        f" and {format_count(more, 'other')}" * (more > 0)
    )
