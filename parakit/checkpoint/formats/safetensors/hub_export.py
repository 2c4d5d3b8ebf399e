"""Writes safetensors: one file, or a Hugging Face folder that `from_pretrained` loads."""

from __future__ import annotations

import json
import os
import re
import secrets
import warnings
from collections.abc import Mapping
from typing import Any

from parakit.checkpoint.formats.destination import Destination
from parakit.checkpoint.formats.export import Export
from parakit.checkpoint.formats.paths import split
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.formats.safetensors.header import EXPORT_TAGS, encode_header, lay_out
from parakit.checkpoint.formats.safetensors.reader import TIES_KEY
from parakit.checkpoint.stores.storage import Storage, reading, storage_for
from parakit.checkpoint.tree.nodes import Stored
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.text import format_count

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
HUB_WEIGHTS = re.compile(r"model(-[0-9a-f]{8})?(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_EMBEDDING = re.compile(r"embed|(^|\.)(lm_head\.|(wte|shared)\.weight$|decoder\.bias$)")
_COMPANIONS = re.compile(
    r"(\w*config|tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|spiece|sentencepiece\.bpe)"
    r"\.(json|txt|model|jinja)"
)


def write_safetensors_file(export: Export, destination: Destination, name: str) -> None:
    """Tied tensors are written under each name, so that a strict `load_state_dict` finds them all."""
    _write_file(export, destination, name, _tensors_of(export), {}, is_last=True)
    destination.remove_old()


def write_hub_folder(
    export: Export, destination: Destination, companions: dict[str, bytes], file_bytes: int
) -> None:
    tensors, ties = _tensors_of(export), {}
    config = _parse_config(companions[CONFIG]) if CONFIG in companions else {}
    if config.get("tie_word_embeddings", True):
        first_paths: dict[str, str] = {}
        for path, stored in tensors.items():
            first = first_paths.setdefault(stored, path)
            # from_pretrained ties only embeddings, and would give any other omitted tensor random values.
            if first != path and (_EMBEDDING.search(path) or _EMBEDDING.search(first)):
                ties[path] = first
    groups: list[dict[str, str]] = [{}]
    total = used = 0
    for path, stored in tensors.items():
        nbytes = export.specs[stored].nbytes
        if path not in ties:
            if used and used + nbytes > file_bytes:
                groups, used = [*groups, {}], 0
            groups[-1][path], used, total = stored, used + nbytes, total + nbytes
    metadata = {TIES_KEY: json.dumps(ties)} if ties else {}
    if len(groups) == 1:
        _write_file(export, destination, SINGLE, groups[0], metadata, is_last=True)
    else:
        # The files that an existing index names must stay as they are until the new index replaces it.
        stem = f"model-{secrets.token_hex(4)}" if destination.old else "model"
        files = {
            f"{stem}-{n:05d}-of-{len(groups):05d}.safetensors": group for n, group in enumerate(groups, 1)
        }
        with destination.undone_on_failure():
            for name, group in files.items():
                _write_file(export, destination, name, group, metadata, is_last=group is groups[-1])
        weight_map = {path: name for name, group in files.items() for path in group}
        destination.put(INDEX, _json({"metadata": {"total_size": total}, "weight_map": weight_map}))
    destination.remove_old()
    for name, content in companions.items():
        destination.put(name, content)
    if CONFIG not in companions:
        warnings.warn(
            f"{destination.storage.location} has no {CONFIG}, which from_pretrained needs. Pass config= to "
            "convert, or write one there with model.config.save_pretrained.",
            stacklevel=4,
        )


def companion_files(
    config: Any, source: Backend, destination: Destination, dtype: str | None, *, overwrite: bool
) -> dict[str, bytes]:
    """The config, tokenizer and the like. Those that the destination has stay, unless it is overwritten."""
    present = _read_companions(destination.storage)
    if config is None:
        files = _read_companions(source.storage) if source.format == "huggingface" else {}
    elif isinstance(config, str | os.PathLike):
        files = _config_at(storage_for(config))
    elif isinstance(config, Mapping):
        files = {CONFIG: _json(dict(config))}
    elif hasattr(config, "to_json_string"):
        files = {CONFIG: config.to_json_string().encode()}
    else:
        raise CheckpointError(
            f"config takes a model's config, a dict or a path, not a {type(config).__name__}."
        )
    if config is not None and not overwrite and present.get(CONFIG, files[CONFIG]) != files[CONFIG]:
        path = destination.storage.path_of(CONFIG)
        raise CheckpointError(
            f"{path} exists. Pass overwrite=True to replace it, or give no config to keep it."
        )
    files = present | files if overwrite else files | present
    if CONFIG in files:
        parsed = _parse_config(files[CONFIG])
        if dtype:  # from_pretrained would cast back to the dtype that the config names
            files[CONFIG] = _json(parsed | {key: dtype for key in ("dtype", "torch_dtype") if key in parsed})
    return files


def _config_at(storage: Storage) -> dict[str, bytes]:
    try:
        files = _read_companions(storage)
    except NotADirectoryError:
        return {CONFIG: _read(*split(storage))}
    if CONFIG not in files:
        raise CheckpointError(
            f"There is no {CONFIG} in {storage.location}. config takes that file or its folder."
        )
    return files


def _read_companions(storage: Storage) -> dict[str, bytes]:
    names = [
        name
        for name, entry in storage.entries().items()
        if _COMPANIONS.fullmatch(name) and not entry.is_folder
    ]
    return {name: _read(storage, name) for name in names}


def _read(storage: Storage, name: str) -> bytes:
    with reading(storage.path_of(name)), storage.open(name) as reader:
        return reader.read(0, reader.size())


def _parse_config(content: bytes) -> dict[str, Any]:
    try:
        return {**json.loads(content)}
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"The model's {CONFIG} is not a JSON object: {error}.") from None


def _json(value: Any) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def _tensors_of(export: Export) -> dict[str, str]:
    """The stored name of each tensor, by its dotted path."""
    leaves = export.contents.flat()
    if values := [path for path, leaf in leaves.items() if not isinstance(leaf, Stored)]:
        warnings.warn(
            f"safetensors holds only tensors, so {format_count(len(values), 'plain value')} will be left "
            f"out: {', '.join(values[:3])}{' and more' * (len(values) > 3)}.",
            stacklevel=5,
        )
    return {
        path: export.specs.ties.get(leaf.name, leaf.name)
        for path, leaf in leaves.items()
        if isinstance(leaf, Stored)
    }


def _write_file(
    export: Export,
    destination: Destination,
    name: str,
    tensors: dict[str, str],
    metadata: dict[str, str],
    *,
    is_last: bool,
) -> None:
    # With the widest elements first, every tensor is aligned.
    specs = {path: export.specs[stored] for path, stored in tensors.items()}
    order = sorted(specs, key=lambda path: -specs[path].itemsize)
    entries = lay_out(((path, specs[path].dtype, specs[path].shape) for path in order), EXPORT_TAGS)
    header = encode_header(entries, {"format": "pt", **metadata})
    with destination.file(name, len(header) + sum(spec.nbytes for spec in specs.values())) as writer:
        writer.write([header])
        for path in order:
            for block in export.blocks(tensors[path], Box.whole(specs[path].shape)):
                writer.write([block])
        if is_last:
            export.finish_reading()
