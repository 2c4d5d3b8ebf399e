"""What `from_pretrained` does on each rank alone, before the model is sharded."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedModel

from parakit.checkpoint.formats.converted.reader import ConvertedCheckpoint
from parakit.checkpoint.opening import open_backend
from parakit.errors import CheckpointError
from parakit.integrations import peft
from parakit.integrations.transformers.building import model_for
from parakit.integrations.transformers.downloading import HUB_OPTIONS, weights_file
from parakit.integrations.transformers.mapping import replace_values
from parakit.integrations.transformers.skeleton import Skeleton, models_in

_BUILD_OPTIONS = ("attn_implementation", "experts_implementation")
_OWN_PLACEMENT = ("device_map", "tp_plan", "distributed_config", "quantization_config")


class Prepared:
    """`model` is ready to be sharded. `weights` has its names, and `adapter_file` is loaded after them."""

    def __init__(
        self,
        name: str,
        dtype: Any,
        model_class: Any,
        adapter: Any,
        variant: str | None,
        options: dict[str, Any],
    ) -> None:
        if refused := [key for key in _OWN_PLACEMENT if key in options]:
            raise CheckpointError(f"from_pretrained takes no {refused[0]}: the plan says where tensors go.")
        options = dict(options)
        hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        building = {key: options.pop(key) for key in _BUILD_OPTIONS if key in options}
        resize, dtype = options.pop("ignore_mismatched_sizes", False), options.pop("torch_dtype", dtype)
        trusted = {"trust_remote_code": bool(options.pop("trust_remote_code", False))}
        config = options.pop("config", name)
        if isinstance(config, str | os.PathLike):
            reader: Any
            trusting: dict[str, bool]
            if isinstance(model_class, type) and issubclass(model_class, PreTrainedModel):
                reader, trusting = model_class.config_class, {}
            else:
                reader, trusting = transformers.AutoConfig, trusted
            config, options = reader.from_pretrained(
                config, return_unused_kwargs=True, **hub, **trusting, **options
            )
            options.pop("name_or_path", None)

        stored = open_backend(weights_file(name, variant, hub))
        model, found = model_for(
            stored, config, model_class, dtype, options | building, resize=resize, **trusted
        )
        model.name_or_path = model.config.name_or_path = name
        if model.can_generate():
            model.generation_config = _generation_config(name, hub) or model.generation_config
        self.model: Any = model
        self.adapter_file: str | None = None
        recipes = found.recipes
        if adapter is not None:
            self._adapt(
                adapter, {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
            )
            prefix, live = next(models_in(self.model)).prefix, Skeleton(model).live_names
            held = self.model.state_dict(keep_vars=True)
            recipes = {
                copy: recipe
                for name, recipe in recipes.items()
                for copy in peft.with_copies(prefix + live[name], self.model)
                if copy in held
            }
            self._check_all_get_values(held, recipes)
        self.model.eval()
        self.weights = ConvertedCheckpoint(stored, recipes)

    def _check_all_get_values(self, held: Mapping[str, Any], recipes: Mapping[str, Any]) -> None:
        read = set(recipes)
        if self.adapter_file is not None:
            read.update(
                peft.adapter_names(self.model, peft.active_adapter(self.model), embeddings=False).values()
            )
        filled = {id(held[name]) for name in read}
        for name, value in held.items():
            if value.is_meta and id(value) not in filled:
                raise CheckpointError(
                    f"Neither the model's weights nor peft give {name!r} a value. Make the peft model in one "
                    "process, and pass it to pk.shard."
                )

    def _adapt(self, adapter: Any, hub: Mapping[str, Any]) -> None:
        is_saved = isinstance(adapter, str | os.PathLike)
        if is_saved:
            self.adapter_file = weights_file(os.fspath(adapter), None, hub, stem="adapter_model")
            adapter = peft.saved_config(os.fspath(adapter), hub)
        elif not peft.is_peft_config(adapter):
            raise CheckpointError(
                f"adapter takes a peft config, a folder or a name, not a {type(adapter).__name__}."
            )
        self.model = peft.add_adapter(self.model, adapter, replace_values, is_saved=is_saved)


def _generation_config(name: str, hub: Mapping[str, Any]) -> GenerationConfig | None:
    """Older folders keep these settings in the model's config."""
    in_model_config: dict[str, Any] = {"config_file_name": "config.json", "_from_model_config": True}
    for options in ({}, in_model_config):
        try:
            return GenerationConfig.from_pretrained(name, **hub, **options)
        except OSError:
            continue
    return None
