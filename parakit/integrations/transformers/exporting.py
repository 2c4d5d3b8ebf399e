"""The folder that `save_pretrained` would write for a model's tensors, wherever those are read from."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from parakit.checkpoint.formats.converted.export import export_of
from parakit.checkpoint.formats.converted.recipes import ReadBox, Recipe
from parakit.checkpoint.formats.safetensors.hub_export import Files, HubFolder
from parakit.errors import CheckpointError
from parakit.geometry.spec import TensorSpec
from parakit.geometry.text import format_count
from parakit.integrations import peft
from parakit.integrations.transformers import compat
from parakit.integrations.transformers.mapping import stored_recipes
from parakit.integrations.transformers.skeleton import Found, Skeleton, models_in

_MOST_MISFITS_SHOWN = 6


class Held(NamedTuple):
    """Tensors under a model's own names. Tied ones have equal `identities`."""

    specs: Mapping[str, TensorSpec]
    identities: Mapping[str, Hashable]
    read: ReadBox
    finish_reading: Callable[[], None] = lambda: None


def the_model_in(module: Any) -> Found:
    """A transformers model, bare or inside peft, DDP or torch.compile."""
    found = list(models_in(module)) if isinstance(module, nn.Module) else []
    if len(found) != 1 or found[0].owner_prefix:
        where = f" Pass its {found[0].owner_prefix.rstrip('.')!r}." if found else ""
        raise CheckpointError(
            f"A Hugging Face folder holds a transformers or peft model, not a {type(module).__name__}.{where}"
        )
    return found[0]


def model_folder(model: PreTrainedModel, held: Held, companions: dict[str, bytes]) -> HubFolder:
    """`model` is unsharded, and may be on the meta device."""
    left_out = compat.never_saved(model)
    names = dict.fromkeys(name for name in held.specs if name not in left_out)
    tied = {
        name: source
        for name, source in compat.declared_ties(model).items()
        if name in names and source in names and held.identities[name] == held.identities[source]
    }
    recipes = stored_recipes(model, {name: held.specs[name] for name in names if name not in tied})
    # The file notes what it leaves out, so that parakit needs no model to find it.
    stored_names = {
        recipe.copied(lambda name: held.specs[name].shape): key for key, recipe in recipes.items()
    }
    aliases = stored_recipes(model, {name: held.specs[name] for name in tied})
    ties = {
        alias: stored_names[tied[name]]
        for alias, recipe in aliases.items()
        if (name := recipe.copied(lambda name: held.specs[name].shape)) and tied[name] in stored_names
    }
    buffers = [stored_names[name] for name, _ in model.named_buffers() if name in stored_names]
    ties = {alias: name for alias, name in ties.items() if alias not in recipes}
    return HubFolder(export_of(recipes, held.read, held.finish_reading, buffers), companions, ties)


def adapter_folder(names: Mapping[str, str], held: Held, companions: dict[str, bytes]) -> HubFolder:
    """`names` has the held tensor for each name in the adapter's file."""
    specs = {stored: held.specs[name] for stored, name in names.items()}
    recipes = {
        stored: Recipe.copy_of(names[stored], spec.shape, spec.dtype) for stored, spec in specs.items()
    }
    return HubFolder(export_of(recipes, held.read, held.finish_reading), companions, {}, is_adapter=True)


def misfits(model: PreTrainedModel, specs: Mapping[str, TensorSpec]) -> list[str]:
    """Why these tensors are not the model's."""
    wanted = model.state_dict(keep_vars=True)
    filled = {id(wanted[name]) for name in specs if name in wanted}
    absent = [
        n for n, value in wanted.items() if id(value) not in filled and n not in compat.never_saved(model)
    ]
    missing, unexpected = compat.worth_reporting(model, absent, specs.keys() - wanted.keys())
    return [
        *(f"{name!r} has no place in it" for name in specs if name in unexpected),
        *(f"{name!r} is missing" for name in absent if name in missing),
        *(
            f"{name!r} has the shape {spec.shape}, not {tuple(wanted[name].shape)}"
            for name, spec in specs.items()
            if name in wanted and spec.shape != wanted[name].shape
        ),
    ]


def does_not_fit(model: nn.Module, problems: list[str], way_out: str) -> CheckpointError:
    step = -(-len(problems) // _MOST_MISFITS_SHOWN)  # A sample, so that each kind of problem shows.
    return CheckpointError(
        f"The tensors do not fit the {type(model).__name__} that the config describes, so from_pretrained "
        f"would not give them back ({format_count(len(problems), 'problem')}):\n  "
        + "\n  ".join(problems[::step] + ["..."] * (step > 1))
        + f"\nNothing was written. {way_out}"
    )


def config_files(model: PreTrainedModel, **changes: Any) -> Files:
    """The configs of an unsharded model."""
    config = copy.deepcopy(model.config)
    config.update({"architectures": [type(model).__name__], "dtype": model.dtype, **changes})
    with tempfile.TemporaryDirectory() as folder:
        compat.save_own_code(model, folder, config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        return Files({path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()})


def files_of(config: Any) -> Files:
    """The config files for a transformers model, a peft model or a peft config."""
    if peft.is_peft_config(config):
        return Files(peft.config_file(config))
    found = the_model_in(config)
    model = Skeleton(found.model).model
    if found.has_adapter:
        return Files(peft.config_file(found.owner.peft_config[peft.active_adapter(found.owner)], model))
    return config_files(model)
