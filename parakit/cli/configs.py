"""A language model and its batch, on the meta device, from a config of transformers."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from parakit.errors import ShardingError

# The models whose loss comes from `input_ids` and `labels` of one shape.
_HEADS = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
}


def model_from(name_or_path: str, dtype: torch.dtype, length: int) -> tuple[torch.nn.Module, str]:
    """The model that will take sequences of `length`, and code that makes it."""
    is_local = name_or_path.endswith(".json") or name_or_path.startswith((".", "~", os.sep))
    if is_local or os.path.exists(name_or_path):
        name_or_path = os.path.expanduser(name_or_path)
        _check_file(Path(name_or_path))
    try:
        import transformers
    except ImportError as error:
        raise ShardingError(
            "A config needs transformers. Install it with: pip install transformers"
        ) from error

    config = _read(transformers, name_or_path)
    mappings = {auto: getattr(transformers, mapping) for auto, mapping in _HEADS.items()}
    classes = {auto: mapping[type(config)] for auto, mapping in mappings.items() if type(config) in mapping}
    if not classes:
        raise ShardingError(
            f"Cannot make up a batch for a {config.model_type!r} model, since it is not a language model. "
            "Call pk.search_plans in Python, with a batch of your own."
        )
    named = [auto for auto, kind in classes.items() if kind.__name__ in (config.architectures or ())]
    auto = [*named, *classes][0]
    try:
        with torch.device("meta"):
            model = getattr(transformers, auto).from_config(config, dtype=dtype)
    except Exception as error:  # A constructor may raise anything on sizes that make no sense.
        raise ShardingError(
            f"{classes[auto].__name__} cannot be built from {name_or_path}: {type(error).__name__}: {error}"
        ) from error
    _warn_of_differences(config, type(model).__name__, length)
    code = [
        "import transformers",
        "",
        "import parakit as pk",
        "",
        f"config = transformers.AutoConfig.from_pretrained({name_or_path!r})",
        'with torch.device("meta"):',
        f"    model = transformers.{auto}.from_config(config, dtype={dtype})",
        "",
    ]
    return model, "\n".join(code)


def batch_of(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.zeros(rows, length, dtype=torch.int64, device="meta")
    return {"input_ids": ids, "labels": ids}


def _check_file(path: Path) -> None:
    """transformers refuses the same files, but says neither where nor why."""
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise ShardingError(f"There is no config at {file}. Give a config.json, its folder, or a hub name.")
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        is_syntax = isinstance(error, json.JSONDecodeError) and not error.doc.startswith("\ufeff")
        fault = f"valid JSON: {error}" if is_syntax else "plain UTF-8. Save it so, with no byte order mark"
        raise ShardingError(f"{file} is not {fault}.") from error
    if not isinstance(content, dict) or not isinstance(content.get("model_type"), str):
        raise ShardingError(
            f'{file} has no "model_type", such as "llama". Give the config.json of a transformers model.'
        )


def _read(transformers: Any, name_or_path: str) -> Any:
    try:
        content, _ = transformers.PretrainedConfig.get_config_dict(name_or_path)
    except (OSError, ValueError) as error:
        raise ShardingError(
            f"{name_or_path} is not a file or folder here, and the hub did not give its config: {error}"
        ) from error
    if content.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ShardingError(
            f"transformers {transformers.__version__} has no model_type {content.get('model_type')!r}, which "
            f"{name_or_path} names. For a model with its own code, call pk.search_plans in Python."
        )
    try:
        return transformers.AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
    except Exception as error:  # Each config validates its fields with errors of its own.
        raise ShardingError(f"{name_or_path} has a wrong value: {error}") from error


def _warn_of_differences(config: Any, built: str, length: int) -> None:
    """Where the figures would be those of another run than the config describes."""
    notes = []
    if config.architectures and built not in config.architectures:
        notes.append(f"The config is that of a {config.architectures[0]}, but the figures are for a {built}.")
    if getattr(config, "quantization_config", None):
        notes.append("The config's quantization is left out: the figures are for weights in --dtype.")
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if isinstance(positions, int) and 0 < positions < length:
        notes.append(
            f"--length is {length:,}, but the config has {positions:,} positions. A model that learns its "
            "positions cannot run on longer sequences, which a dry run does not notice."
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)
