"""The public `convert`: the engine's, with Hugging Face folders written as their own library would.

It imports torch and transformers only to write such a folder, and only if they are installed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from importlib.util import find_spec
from typing import Any, TypeVar, cast

from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.formats.safetensors.hub_export import (
    ADAPTER_CONFIG,
    CONFIG,
    HubFolder,
    Translated,
    parse_config,
)
from parakit.checkpoint.tools import conversion

Convert = TypeVar("Convert", bound=Callable[..., Any])


def _translating(engine: Convert) -> Convert:
    @wraps(engine)
    def convert(source: Any, destination: Any, **options: Any) -> Any:
        if options.get("format") == "huggingface":
            config = options.get("config")
            model = config if hasattr(config, "state_dict") else None
            if model is not None or hasattr(config, "peft_type"):
                from parakit.integrations.transformers.exporting import files_of

                config = files_of(config)
            options["config"] = Translated(config, partial(_translate, model))
        return engine(source, destination, **options)

    return cast(Convert, convert)


def _translate(model: Any, folder: HubFolder, source: Backend, dtype: str | None) -> HubFolder:
    companions = folder.companions
    is_lora = any(".lora_" in name for name in folder.export.specs)
    has_type = CONFIG in companions and "model_type" in parse_config(companions[CONFIG])
    if not (is_lora or has_type or ADAPTER_CONFIG in companions) or not all(
        map(find_spec, ("torch", "transformers"))
    ):
        return folder
    from parakit.integrations.transformers.fitting import fitted

    return fitted(folder, model, dtype, is_stored_form=source.format == "huggingface")


convert = _translating(conversion.convert)
