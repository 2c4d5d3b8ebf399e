"""Gives the folder that `convert` is about to write the names, dtypes and configs of its own library."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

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
from parakit.checkpoint.state.live import module_entries
from parakit.errors import CheckpointError
from parakit.geometry.dtypes import dtype_name
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.integrations import peft
from parakit.integrations.transformers import compat
from parakit.integrations.transformers.exporting import (
    Held,
    adapter_folder,
    does_not_fit,
    model_folder,
    the_model_in,
)
from parakit.integrations.transformers.mapping import match
from parakit.integrations.transformers.recognising import best_fit, known_config

_GENERATION_CONFIG = "generation_config.json"
_WAY_OUT = "Pass the model's own config, or choose and name its tensors with only, exclude and rename."


def fitted(folder: HubFolder, live: Any, dtype: str | None, *, is_stored_form: bool) -> HubFolder:
    """The folder with the names of its own library. `live` is the model that was given as config, if any."""
    names = tensors_of(folder.export, warn=False)
    specs = {name: folder.export.specs[stored] for name, stored in names.items()}
    if ADAPTER_CONFIG in folder.companions and (CONFIG not in folder.companions or peft.has_lora(names)):
        return _adapter(folder, live, names, specs, is_stored_form)
    if peft.has_lora(names) and (
        CONFIG not in folder.companions or known_config(folder.companions) is not None
    ):
        raise CheckpointError(
            "These tensors are of a peft model, and peft needs the adapter's config to open them. Pass its "
            "LoraConfig, or the peft model, as config. To merge, use pk.save_pretrained(..., merge=True)."
        )
    config = known_config(folder.companions)
    if config is None and live is None:
        return folder

    model, prefix, problems = best_fit(config, live, dtype or "float32", specs, is_stored_form=is_stored_form)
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
        entries = module_entries(owner).by_name
        problems = [f"{name!r} is missing" for name in needed.values() if name not in names]
        problems += [f"{name!r} has no place in it" for name in names if name not in entries]
        problems += [
            f"{name!r} has the shape {spec.shape}, not {tuple(entries[name].shape)}"
            for name, spec in specs.items()
            if name in entries and spec.shape != entries[name].shape
        ]
        if problems:
            raise does_not_fit(owner, problems, _WAY_OUT)
    companions = {name: content for name, content in folder.companions.items() if name != CONFIG}
    return adapter_folder(chosen, _held(folder.export, names), companions)


def _held(export: Export, stored_names: Mapping[str, str]) -> Held:
    return Held(
        {name: export.specs[stored] for name, stored in stored_names.items()},
        stored_names,
        lambda name, box: export.read(stored_names[name], box).reshape(box.sizes),
        export.finish_reading,
    )
