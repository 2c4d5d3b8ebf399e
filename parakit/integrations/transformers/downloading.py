"""Finds a model's weights in a folder, or brings them from the hub into its cache."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from parakit.checkpoint.formats.safetensors.candidates import candidates, is_index
from parakit.errors import CheckpointError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def weights_file(name_or_folder: str, variant: str | None, hub: Mapping[str, Any], *, stem: str = "") -> str:
    """The path of the one file, or the index, that would be loaded. No other weights are downloaded."""
    names = [name for name in candidates(variant) if name.startswith(stem or ("model", "pytorch_model"))]
    if os.path.isdir(name_or_folder):
        paths = (os.path.join(name_or_folder, hub.get("subfolder") or "", name) for name in names)
        found = next(filter(os.path.isfile, paths), None)
    else:
        found = _download(name_or_folder, names, hub)
    if found is None:
        raise CheckpointError(
            f"{name_or_folder} has no weights: none of {', '.join(names)}. Check its name, and the variant."
        )
    return found


def _download(repository: str, names: list[str], hub: Mapping[str, Any]) -> str | None:
    download = partial(hf_hub_download, repository, **hub)
    for name in names:
        try:
            path = download(name)
        except EntryNotFoundError:
            continue
        if is_index(name):
            for file in sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values())):
                download(file)
        return path
    return None
