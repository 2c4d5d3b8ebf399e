"""Finds the class of model that a config and the names of some tensors describe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedModel

from parakit.checkpoint.formats.checkpoint import Checkpoint, backend_of
from parakit.checkpoint.formats.converted.export import specs_of_recipes
from parakit.checkpoint.formats.converted.reader import ConvertedCheckpoint
from parakit.checkpoint.formats.converted.recipes import Recipe
from parakit.checkpoint.formats.elements import is_float
from parakit.checkpoint.formats.safetensors.hub_export import CONFIG, parse_config, read_companions
from parakit.checkpoint.state.lookup import dotted_prefixes
from parakit.errors import CheckpointError
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.integrations import peft
from parakit.integrations.transformers import compat
from parakit.integrations.transformers.building import build
from parakit.integrations.transformers.exporting import misfits, the_model_in
from parakit.integrations.transformers.mapping import match
from parakit.integrations.transformers.skeleton import Skeleton
from parakit.planning.targets import without_gaps


class Fit(NamedTuple):
    """The names are the meta `model`'s, after `prefix`. With None, they are those that its folder stores."""

    model: PreTrainedModel
    prefix: str | None
    problems: list[str]


def best_fit(
    config: Any, live: Any, dtype: str, specs: Mapping[str, TensorSpec], *, is_stored_form: bool = False
) -> Fit:
    """The class is that of `live`, if given. Otherwise the config's own comes first, then the others."""
    return min(_candidates(config, live, dtype, specs, is_stored_form), key=lambda fit: len(fit.problems))


def _candidates(
    config: Any, live: Any, dtype: str, specs: Mapping[str, TensorSpec], is_stored_form: bool
) -> Iterator[Fit]:
    """Models with their problems, up to the first that fits."""
    starts = [f"{start}." for start in dotted_prefixes(next(iter(specs), ""))]
    prefixes = ["", *(start for start in starts if all(name.startswith(start) for name in specs))]
    built: dict[type, PreTrainedModel | None] = {}
    if live is not None:
        skeleton = Skeleton(the_model_in(live).model).model
        built[type(skeleton)] = skeleton
    declared = [getattr(transformers, name, None) for name in getattr(config, "architectures", None) or ()]
    classes = list(built) or list(dict.fromkeys([*filter(None, declared), *compat.classes_for(config)]))
    failure = None
    for prefix in [None, *prefixes] if is_stored_form else [*prefixes, None]:
        for model_class in classes:
            if model_class not in built:
                try:
                    built[model_class] = build(model_class, config, getattr(torch, dtype))
                except Exception as error:  # Not every config suits every head.
                    built[model_class], failure = None, failure or error
            if (model := built[model_class]) is None:
                continue
            if prefix is None:
                problems = _stored_misfits(model, specs, may_have_more=is_stored_form)
            else:
                problems = misfits(model, {name.removeprefix(prefix): spec for name, spec in specs.items()})
            yield Fit(model, prefix, problems)
            if not problems:
                return
    if not any(model is not None for model in built.values()):
        raise CheckpointError(f"transformers cannot build a model from the config: {failure}") from failure


def _stored_misfits(
    model: PreTrainedModel, specs: Mapping[str, TensorSpec], may_have_more: bool
) -> list[str]:
    """A published folder often has the heads of several classes."""
    with suppress(CheckpointError):
        found = match(model, specs, cast=True)
        spare = [] if may_have_more else [f"{name!r} has no place in it" for name in found.unexpected]
        return spare + misfits(model, specs_of_recipes(found.recipes))
    return misfits(model, specs)


def known_config(companions: Mapping[str, bytes]) -> Any:
    """None for a type of model that the installed transformers does not know."""
    fields = parse_config(companions[CONFIG]) if CONFIG in companions else {}
    if (
        not isinstance(fields.get("model_type"), str)
        or fields["model_type"] not in transformers.CONFIG_MAPPING
    ):
        return None
    if "auto_map" in fields or "quantization_config" in fields:  # Other code decides what its tensors are.
        return None
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def as_seen_by(folder: Checkpoint, target: ModelSpecs, *, cast: bool) -> tuple[Checkpoint, ModelSpecs] | None:
    """The folder under the names of the model that has these specs, and those that it is to fill."""
    stored = backend_of(folder)
    config = (
        None if isinstance(stored, ConvertedCheckpoint) else known_config(read_companions(stored.storage))
    )
    names = {plain: name for name in target if (plain := peft.without_adapter(name))}
    if config is None or not names:
        return None
    specs = {plain: target[name] for plain, name in names.items()}
    dtype = next(
        (spec.dtype for spec in specs.values() if is_float(spec.dtype) and spec.itemsize > 1), "float32"
    )
    model, prefix, _ = best_fit(config, None, dtype, specs)
    if prefix is None:
        return None
    found = match(model, stored.tensors, cast=cast)
    recipes = {
        prefix + name: Recipe.copy_of(name, spec.shape, spec.dtype)
        for name in found.unexpected
        if (spec := stored.tensors.get(name))
    } | {names.get(prefix + name, prefix + name): recipe for name, recipe in found.recipes.items()}
    excused = {prefix + name for name in found.excused}
    kept = {name: target[name] for plain, name in names.items() if plain not in excused}
    return Checkpoint(ConvertedCheckpoint(stored, recipes)), without_gaps(kept, target.ties)
