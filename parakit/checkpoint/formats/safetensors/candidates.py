"""Which file of a Hugging Face folder the folder's own library would open."""

from __future__ import annotations

import re
from collections.abc import Collection

from parakit.errors import CheckpointError

# Transformers, then diffusers, then peft: each in the order in which it looks.
_MAIN_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_INDEX = re.compile(r".*\.index(\.[^.]+)?\.json")
_HUB_FILE = re.compile(r"(model|(diffusion_)?pytorch_model|adapter_model)")


def candidates(variant: str | None = None) -> list[str]:
    """The names that a folder's weights may have, the most wanted first. A variant is such as "fp16"."""
    if variant is None:
        return list(_MAIN_FILES)
    return [f"{stem}.{variant}.{suffix}" for stem, _, suffix in (n.rpartition(".") for n in _MAIN_FILES)]


def main_file(files: Collection[str], variant: str | None = None) -> str | None:
    """The file or index to open among these, or None if they are not of a Hugging Face folder."""
    found = next((name for name in candidates(variant) if name in files), None)
    if found is None and variant is not None:
        present = sorted(name for name in files if is_hub_file(name))
        raise CheckpointError(
            f"The folder has no weights of the variant {variant!r}, such as {candidates(variant)[0]}. "
            + (f"It has {', '.join(present[:6])}." if present else "Leave variant out.")
        )
    return found


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def is_hub_file(name: str) -> bool:
    """Whether transformers, diffusers or peft would name a file of weights so."""
    return bool(_HUB_FILE.match(name))
