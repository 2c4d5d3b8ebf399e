"""Finds the model that a checkpoint's tensors and a config describe, for `convert`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from parakit.checkpoint.formats.converted.export import specs_of_recipes
from parakit.checkpoint.formats.elements import is_float
from parakit.checkpoint.formats.export import Export
from parakit.checkpoint.formats.safetensors.hub_export import (
    ADAPTER_CONFIG,
    CONFIG,
    HubFolder,
    parse_config,
    tensors_of,
    to_json,
)
from parakit.checkpoint.state.lookup import dotted_prefixes
from parakit.errors import CheckpointError
from parakit.geometry.dtypes import dtype_name
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.integrations import peft
from parakit.integrations.transformers import compat
from parakit.integrations.transformers.building import build
from parakit.integrations.transformers.exporting import (
    Held,
    adapter_folder,
    does_not_fit,
    misfits,
    model_folder,
    the_model_in,
)
from parakit.integrations.transformers.mapping import match
from parakit.integrations.transformers.skeleton import Skeleton

_GENERATION_CONFIG = "generation_config.json"
_WAY_OUT = "Pass the model's own config, or choose and name its tensors with only, exclude and rename."


def fitted(folder: HubFolder, live: Any, dtype: str | None, *, is_stored_form: bool) -> HubFolder:
    """The folder with the names of its own library. `live` is the model that was given as config, if any."""
    names = tensors_of(folder.export, warn=False)
    specs = {name: folder.export.specs[stored] for name, stored in names.items()}
    if ADAPTER_CONFIG in folder.companions and (CONFIG not in folder.companions or peft.has_lora(names)):
        return _adapter(folder, live, names, specs, is_stored_form)
    if peft.has_lora(names) and (CONFIG not in folder.companions or _config_of(folder) is not None):
        raise CheckpointError(
            "These tensors are of a peft model, and peft needs the adapter's config to open them. Pass its "
            "LoraConfig, or the peft model, as config. To merge, use pk.save_pretrained(..., merge=True)."
        )
    config = _config_of(folder)
    if config is None and live is None:
        return folder

    models = list(_candidates(config, live, dtype or "float32", specs, is_stored_form))
    model, prefix, problems = min(models, key=lambda tried: len(tried[2]))
    if problems:
        raise does_not_fit(model, problems, _WAY_OUT)
    if prefix is None:  # They have the stored names already.
        recipes = match(model, specs, cast=True).recipes
        places = {
            source: name
            for name, recipe in recipes.items()
            for source in (*recipe.sources, *(move.source for move in recipe.moves))
        }
    else:
        places = {name: name.removeprefix(prefix) for name in names}
    export = _with_dtypes(folder.export, model, {names[n]: place for n, place in places.items()}, dtype)
    if is_stored_form and prefix is None:
        return replace(folder, export=export)
    companions = _described(folder.companions, model, dtype or _main_dtype(model, places, specs))
    if prefix is None:
        return replace(folder, export=export, companions=companions)
    tensors_of(export, warn=True)
    own = {places[name]: stored for name, stored in names.items()}
    return model_folder(model, _held(export, {n: own[n] for n in model.state_dict() if n in own}), companions)


def _candidates(
    config: Any, live: Any, dtype: str, specs: Mapping[str, TensorSpec], is_stored_form: bool
) -> Iterator[tuple[PreTrainedModel, str | None, list[str]]]:
    """Models with their problems, up to the first that fits. The prefix is None for stored names."""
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
            yield model, prefix, problems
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


def _config_of(folder: HubFolder) -> Any:
    """None for a type of model that the installed transformers does not know."""
    fields = parse_config(folder.companions[CONFIG]) if CONFIG in folder.companions else {}
    if (
        not isinstance(fields.get("model_type"), str)
        or fields["model_type"] not in transformers.CONFIG_MAPPING
    ):
        return None
    if "auto_map" in fields or "quantization_config" in fields:  # Other code decides what its tensors are.
        return None
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def _with_dtypes(
    export: Export, model: PreTrainedModel, places: Mapping[str, str], dtype: str | None
) -> Export:
    """Takes back the cast of the tensors that `from_pretrained` keeps in float32."""
    if dtype is None:
        return export
    wide = set(compat.kept_in_float32(model, getattr(torch, dtype)))
    if model.dtype == getattr(torch, dtype):
        wide |= {name for name, value in model.state_dict().items() if value.dtype == torch.float32}
    specs = ModelSpecs(export.specs, ties=export.specs.ties)
    for stored, name in places.items():
        if name in wide and is_float(specs[stored].dtype):
            specs[stored] = TensorSpec(specs[stored].shape, "float32", specs[stored].layout)
    return Export(export.contents, specs)


def _main_dtype(model: PreTrainedModel, places: Mapping[str, str], specs: Mapping[str, TensorSpec]) -> str:
    """That of the first floating-point parameter, as in transformers."""
    dtypes = {place: specs[name].dtype for name, place in places.items() if is_float(specs[name].dtype)}
    return next(
        (dtypes[name] for name, _ in model.named_parameters() if name in dtypes), dtype_name(model.dtype)
    )


def _described(companions: dict[str, bytes], model: PreTrainedModel, dtype: str) -> dict[str, bytes]:
    """Adds what `save_pretrained` adds to a config."""
    fields = parse_config(companions[CONFIG]) | {"architectures": [type(model).__name__], "dtype": dtype}
    fields.pop("torch_dtype", None)
    added = {}
    if model.can_generate():
        added[_GENERATION_CONFIG] = model.generation_config.to_json_string(use_diff=True).encode()
    return added | companions | {CONFIG: to_json(dict(sorted(fields.items())))}


def _adapter(
    folder: HubFolder, live: Any, names: dict[str, str], specs: dict[str, TensorSpec], is_stored_form: bool
) -> HubFolder:
    if is_stored_form and not any(".default." in name for name in names):
        chosen = {name: name for name in names}
    elif live is None:
        chosen = peft.lora_names(specs, parse_config(folder.companions[ADAPTER_CONFIG]))
    else:
        owner = the_model_in(live).owner
        adapter = peft.active_adapter(owner)
        needed = peft.adapter_names(owner, adapter, embeddings=False)
        chosen = needed | {
            key: name for key, name in peft.adapter_names(owner, adapter).items() if name in names
        }
        if absent := [name for name in needed.values() if name not in names]:
            raise CheckpointError(f"The checkpoint lacks {absent[0]!r} of the model's adapter. {_WAY_OUT}")
    companions = {name: content for name, content in folder.companions.items() if name != CONFIG}
    return adapter_folder(chosen, _held(folder.export, names), companions)


def _held(export: Export, stored_names: Mapping[str, str]) -> Held:
    return Held(
        {name: export.specs[stored] for name, stored in stored_names.items()},
        stored_names,
        lambda name, box: export.read(stored_names[name], box).reshape(box.sizes),
        export.finish_reading,
    )
