"""peft's adapters: where their layers keep a model's own, and what `PeftModel.from_pretrained` reads.

Only the functions that are given an adapted model or a peft config import peft.
"""

from __future__ import annotations

import copy
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from parakit.checkpoint.formats.safetensors.hub_export import ADAPTER_CONFIG
from parakit.checkpoint.state.live import module_entries
from parakit.errors import CheckpointError
from parakit.geometry.spec import TensorSpec
from parakit.tensors.compat.module_copies import bare_copy

_PREFIX = "base_model.model."
_OWN_CONFIG = "Pass the config that the adapter was trained with."
_LORA = re.compile(
    r"(?P<layer>.+)\.(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?P<leaf>\.weight|\.bias)?"
)


def is_peft_model(module: object) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def is_peft_config(value: object) -> bool:
    return "peft" in sys.modules and isinstance(value, sys.modules["peft"].PeftConfig)


def is_tuned_layer(module: nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def is_adapted(model: nn.Module) -> bool:
    return "peft" in sys.modules and any(map(wrapped_child, model.modules()))


def wrapped_child(module: nn.Module, *, trained: bool = False) -> str | None:
    """The child of a peft wrapper that is the model's own module; if `trained`, the copy that is in use."""
    if is_tuned_layer(module):
        return "base_layer"
    other: Any = sys.modules.get("peft.utils.other")
    if other is None or not isinstance(module, other.AuxiliaryTrainingWrapper):
        return None
    if not isinstance(module, other.ModulesToSaveWrapper):
        return "token_adapter"
    in_use = [name for name in module.active_adapters if name in module.modules_to_save]
    return f"modules_to_save.{in_use[0]}" if trained and in_use else "original_module"


def with_copies(name: str, model: Any) -> list[str]:
    """A tensor's name, and those of the copies that `modules_to_save` may have made of it."""
    if ".original_module." not in f".{name}":
        return [name]
    adapters = getattr(model, "peft_config", ())
    return [name, *(name.replace("original_module.", f"modules_to_save.{key}.") for key in adapters)]


def active_adapter(model: Any) -> str:
    active = model.active_adapters if is_peft_model(model) else model.active_adapters()
    if len(active) != 1:
        raise CheckpointError(
            f"The model has {len(active)} active adapters, and a folder holds one. Choose with set_adapter."
        )
    return active[0]


def adapter_names(model: Any, adapter: str, *, embeddings: bool | Literal["auto"] = "auto") -> dict[str, str]:
    """The model's name for each name in its adapter's file. `embeddings` is `save_embedding_layers`."""
    from peft import get_peft_model_state_dict

    config = model.peft_config[adapter]
    entries = module_entries(model).by_name
    markers = {
        name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in entries.items()
    }
    names = {id(marker): name for name, marker in markers.items()}
    if not config.is_prompt_learning:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`|Could not")
            kept = get_peft_model_state_dict(model, markers, adapter, save_embedding_layers=embeddings)
        if all(id(value) in names for value in kept.values()):
            prefix = "" if is_peft_model(model) else _PREFIX
            return {prefix + name: names[id(value)] for name, value in kept.items()}
    raise CheckpointError(
        f"The file of a {type(config).__name__} adapter holds values that peft computes, and parakit only "
        "copies tensors. Save pk.trainable(model), load it in one process, and use peft's save_pretrained."
    )


def config_file(config: Any, base: nn.Module | None = None) -> dict[str, bytes]:
    """The adapter's config, as peft saves it."""
    config, classes = copy.deepcopy(config), None
    config.inference_mode = True
    if base is not None:
        config.base_model_name_or_path = config.base_model_name_or_path or base.name_or_path or None
        if config.task_type is None:
            classes = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=classes)
        return {ADAPTER_CONFIG: Path(folder, ADAPTER_CONFIG).read_bytes()}


def without_adapter(name: str) -> str | None:
    """A tensor's name as it was before peft wrapped its layer, or None for one of the adapter's own."""
    if _LORA.fullmatch(name) or ".modules_to_save." in name:
        return None
    return name.replace(".base_layer.", ".").replace(".original_module.", ".")


def has_lora(names: Collection[str]) -> bool:
    return any(map(_LORA.fullmatch, names))


def lora_names(saved: Mapping[str, TensorSpec], config: Mapping[str, Any]) -> dict[str, str]:
    """Like `adapter_names`, from a checkpoint's tensors and the adapter's config alone."""
    by_model = "Pass the peft model as config, or use pk.save_pretrained."
    if config.get("peft_type") != "LORA" or config.get("trainable_token_indices"):
        raise CheckpointError(f"A config alone is enough only for a plain LoRA adapter. {by_model}")
    parts = {name: found for name in saved if (found := _LORA.fullmatch(name))}
    adapters = {found["adapter"] for found in parts.values()}
    if len(adapters) != 1:
        raise CheckpointError(
            f"The config is of a LoRA adapter, but the tensors are of {len(adapters)} such adapters. "
            "Choose one with only or exclude."
        )
    if bool(config.get("use_dora")) != any("magnitude" in found["part"] for found in parts.values()):
        raise CheckpointError(f"The tensors do not fit the config's use_dora. {_OWN_CONFIG}")
    names, ranks = {}, {config.get("r"), *(config.get("rank_pattern") or {}).values()}
    for name, found in parts.items():
        if (
            found["part"].endswith("A")
            and saved[name].shape[0] not in ranks
            and not config.get("target_parameters")
        ):
            raise CheckpointError(
                f"{name!r} has rank {saved[name].shape[0]}, but the config has r={config.get('r')}. "
                + _OWN_CONFIG
            )
        leaf = "" if found["part"] == "lora_magnitude_vector" else found["leaf"] or ""
        names[f"{found['layer']}.{found['part']}{leaf}"] = name
    layers = {found["layer"] for found in parts.values()}
    targets: Any = config.get("target_modules")
    for layer in layers if isinstance(targets, list) and not config.get("target_parameters") else ():
        if not any(f".{layer}".endswith(f".{target}") for target in targets):
            raise CheckpointError(
                f"{layer!r} has an adapter, but is none of the config's target_modules, so peft would leave "
                f"it out. {_OWN_CONFIG}"
            )
    copies, whole = f".modules_to_save.{adapters.pop()}.", config.get("modules_to_save") or ()
    for name in saved.keys() - parts.keys():
        is_bias = name.endswith("bias") and ".original_module." not in name
        if copies in name or (".original_module." not in name and any(f".{m}." in f".{name}" for m in whole)):
            names[name.replace(copies, ".")] = name
        elif is_bias and (
            config.get("bias") == "all"
            or (config.get("bias") == "lora_only" and name.removesuffix(".base_layer.bias") in layers)
        ):
            names[name] = name
    return {_PREFIX + stored.split(_PREFIX, 1)[-1]: name for stored, name in sorted(names.items())}


def saved_config(name_or_folder: str, hub: Mapping[str, Any]) -> Any:
    """A saved adapter's config, set for training."""
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(name_or_folder, **hub)
    config.inference_mode = False
    return config


def add_adapter(
    model: nn.Module, config: Any, replace_values: Callable[[Tensor, Tensor], None], *, is_saved: bool
) -> Any:
    """Adapts a model whose weights are on the meta device. The adapter's own get their real start values.

    Meanwhile each weight is a single NaN, so that a start value which depends on one cannot go unnoticed.
    """
    from peft import get_peft_model

    weights = [weight for weight in model.parameters() if weight.is_meta and weight.is_floating_point()]
    for weight in weights:
        replace_values(
            weight, torch.full((), torch.nan, dtype=weight.dtype, device="cpu").expand(weight.shape)
        )
    way_out = "which no rank has whole. Make the peft model in one process, and pass it to pk.shard."
    try:
        with torch.device("cpu"):
            adapted = get_peft_model(model, copy.deepcopy(config))
    except RuntimeError as error:
        raise CheckpointError(
            f"peft cannot initialise this adapter ({error}). It may need the model's weights, {way_out}"
        ) from error
    unread = {id(weight) for weight in weights if weight.numel() <= 1 or not any(weight.stride())}
    if len(unread & set(map(id, adapted.parameters()))) < len(weights):
        raise CheckpointError(f"This adapter's initialisation rewrites the model's weights, {way_out}")
    for name, parameter in adapted.named_parameters():
        if parameter.is_meta or (id(parameter) not in unread and not parameter.isnan().any()):
            continue
        if not (id(parameter) in unread or is_saved or ".modules_to_save." in name):
            raise CheckpointError(
                f"peft computes the start of {name!r} from the model's weights, which no rank has whole. "
                "Make the adapter in one process, save it with peft, and pass its folder as adapter."
            )
        replace_values(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
    return adapted


def merged(layer: nn.Module, values_of: Callable[[Tensor], Tensor]) -> nn.Module:
    """A whole copy of an adapted layer, with the adapter merged in by peft."""
    whole: Any = bare_copy(layer, values_of)[0]
    while is_tuned_layer(whole):
        whole.merged_adapters = list(whole.merged_adapters)
        whole._caches = {}
        if not whole.merged and not whole.disable_adapters:
            whole.merge()
        whole = whole.base_layer
    return whole
