"""Writes safetensors: one file, or a Hugging Face folder that `from_pretrained` loads."""

from __future__ import annotations

import json
import math
import os
import re
import secrets
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
ADAPTER_CONFIG, _ADAPTER = "adapter_config.json", "adapter_model.safetensors"
_ADAPTER_WEIGHTS = re.compile(re.escape(_ADAPTER))
_EMBEDDING = re.compile(r"embed|(^|\.)(lm_head\.|(wte|shared)\.weight$|decoder\.bias$)")
_COMPANIONS = re.compile(
    r"(\w*config|tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|spiece|sentencepiece\.bpe)"
    r"\.(json|txt|model|jinja)"
)


def write_safetensors_file(export: Export, destination: Destination, name: str) -> None:
    """Tied tensors are written under each name, so that a strict `load_state_dict` finds them all."""
    _write_file(export, destination, name, tensors_of(export, warn=True), {}, is_last=True)
    destination.remove_old()


@dataclass(frozen=True)
class HubFolder:
    """What goes into a folder. `ties` are the names to leave out, and the name that each shares."""

    export: Export
    companions: dict[str, bytes]
    ties: Mapping[str, str]
    is_adapter: bool = False


@dataclass(frozen=True)
class Translated:
    """A `config` for `convert`, with the step that gives a folder the names which its own library would."""

    config: Any
    translate: Callable[[HubFolder, Backend, str | None], HubFolder]
    """Takes the folder, the source and the dtype that was asked for."""


class Files(dict[str, bytes]):
    """A `config` that has been written already: contents by file name."""


def convert_to_hub_folder(
    export: Export,
    source: Backend,
    storage: Storage,
    config: Any,
    dtype: str | None,
    *,
    file_bytes: int,
    overwrite: bool,
    fsync: bool,
) -> None:
    translate = config.translate if isinstance(config, Translated) else None
    config = config.config if isinstance(config, Translated) else config
    companions = _companion_files(config, source, Destination(storage, HUB_WEIGHTS, fsync=fsync), overwrite)
    if dtype and CONFIG in companions:  # from_pretrained would cast back to the dtype that the config names
        parsed = parse_config(companions[CONFIG])
        companions[CONFIG] = to_json(
            parsed | {key: dtype for key in ("dtype", "torch_dtype") if key in parsed}
        )
    folder = HubFolder(export, companions, _embedding_ties(export, companions))
    folder = translate(folder, source, dtype) if translate else folder
    destination = destination_for(storage, is_adapter=folder.is_adapter, fsync=fsync)
    destination.check(source, overwrite=overwrite, is_folder=True)
    folder.export.progress = export.progress
    write_hub_folder(folder, destination, file_bytes)
    if not folder.is_adapter and CONFIG not in companions:
        warnings.warn(
            f"{storage.location} has no {CONFIG}, which from_pretrained needs. Pass config= to convert, or "
            "write one there with model.config.save_pretrained.",
            stacklevel=4,
        )


def destination_for(storage: Storage, *, is_adapter: bool, fsync: bool) -> Destination:
    return Destination(storage, _ADAPTER_WEIGHTS if is_adapter else HUB_WEIGHTS, fsync=fsync)


def write_hub_folder(folder: HubFolder, destination: Destination, file_bytes: int) -> None:
    export = folder.export
    groups: list[dict[str, str]] = [{}]
    total = used = count = 0
    for path, stored in tensors_of(export, warn=True).items():
        spec = export.specs[stored]
        if path not in folder.ties:
            if used and used + spec.nbytes > file_bytes and not folder.is_adapter:  # peft reads one file.
                groups, used = [*groups, {}], 0
            groups[-1][path], used, total = stored, used + spec.nbytes, total + spec.nbytes
            count += math.prod(spec.shape) * (stored not in export.specs.buffers)
    metadata = {TIES_KEY: json.dumps(dict(folder.ties))} if folder.ties else {}
    if len(groups) == 1:
        name = _ADAPTER if folder.is_adapter else SINGLE
        _write_file(export, destination, name, groups[0], metadata, is_last=True)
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
        sizes = {"total_parameters": count, "total_size": total}
        destination.put(INDEX, to_json({"metadata": sizes, "weight_map": weight_map}))
    destination.remove_old()
    for name, content in folder.companions.items():
        destination.put(name, content)


def _embedding_ties(export: Export, companions: Mapping[str, bytes]) -> dict[str, str]:
    """from_pretrained ties only embeddings, and would give any other omitted tensor random values."""
    ties: dict[str, str] = {}
    if CONFIG not in companions or parse_config(companions[CONFIG]).get("tie_word_embeddings", True):
        first_paths: dict[str, str] = {}
        for path, stored in tensors_of(export).items():
            first = first_paths.setdefault(stored, path)
            if first != path and (_EMBEDDING.search(path) or _EMBEDDING.search(first)):
                ties[path] = first
    return ties


def _companion_files(
    config: Any, source: Backend, destination: Destination, overwrite: bool
) -> dict[str, bytes]:
    """The config, tokenizer and the like. Those that the destination has stay, unless it is overwritten."""
    present = read_companions(destination.storage)
    if config is None:
        files = read_companions(source.storage) if source.format == "huggingface" else {}
    elif isinstance(config, Files):
        files = config
    elif isinstance(config, str | os.PathLike):
        files = _config_at(storage_for(config))
    elif isinstance(config, Mapping):
        files = {ADAPTER_CONFIG if "peft_type" in config else CONFIG: to_json(dict(config))}
    elif hasattr(config, "to_json_string"):
        files = {CONFIG: config.to_json_string().encode()}
    else:
        raise CheckpointError(
            f"config takes a model, its config, a dict or a path, not a {type(config).__name__}."
        )
    for name in (CONFIG, ADAPTER_CONFIG) if config is not None and not overwrite else ():
        if name in files and present.get(name, files[name]) != files[name] and not destination.old:
            path = destination.storage.path_of(name)
            raise CheckpointError(
                f"{path} exists. Pass overwrite=True to replace it, or give no config to keep it."
            )
    return present | files if overwrite else files | present


def _config_at(storage: Storage) -> dict[str, bytes]:
    try:
        files = read_companions(storage)
    except NotADirectoryError:
        folder, name = split(storage)
        return {name if name == ADAPTER_CONFIG else CONFIG: _read(folder, name)}
    if CONFIG not in files and ADAPTER_CONFIG not in files:
        raise CheckpointError(
            f"There is no {CONFIG} in {storage.location}. config takes that file or its folder."
        )
    return files


def read_companions(storage: Storage) -> dict[str, bytes]:
    names = [
        name
        for name, entry in storage.entries().items()
        if _COMPANIONS.fullmatch(name) and not entry.is_folder
    ]
    return {name: _read(storage, name) for name in names}


def _read(storage: Storage, name: str) -> bytes:
    with reading(storage.path_of(name)), storage.open(name) as reader:
        return reader.read(0, reader.size())


def parse_config(content: bytes) -> dict[str, Any]:
    try:
        return {**json.loads(content)}
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"The model's {CONFIG} is not a JSON object: {error}.") from None


def to_json(value: Any) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def tensors_of(export: Export, *, warn: bool = False) -> dict[str, str]:
    """The stored name of each tensor, by its dotted path."""
    leaves = export.contents.flat()
    if warn and (values := [path for path, leaf in leaves.items() if not isinstance(leaf, Stored)]):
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
