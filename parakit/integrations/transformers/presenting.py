"""Presents a Hugging Face folder under the names, and in the shapes, that the models of a state have."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parakit.checkpoint.formats.checkpoint import Checkpoint
from parakit.checkpoint.formats.converted.reader import ConvertedCheckpoint
from parakit.checkpoint.formats.converted.recipes import ReadBox, Recipe
from parakit.checkpoint.formats.paths import split
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.formats.safetensors.candidates import is_hub_file, main_file
from parakit.checkpoint.formats.safetensors.hub_export import ADAPTER_CONFIG, CONFIG
from parakit.checkpoint.io.memory import as_raw
from parakit.checkpoint.opening import open_backend
from parakit.checkpoint.state.live import module_entries
from parakit.checkpoint.state.trainable import Selection
from parakit.checkpoint.stores.storage import PathLike, storage_for
from parakit.checkpoint.tree.nodes import join, leaves
from parakit.checkpoint.tree.renaming import Rename, rename_tree
from parakit.errors import CheckpointError
from parakit.geometry.dtypes import dtype_name
from parakit.geometry.text import format_count
from parakit.integrations import peft
from parakit.integrations.transformers import compat
from parakit.integrations.transformers.mapping import fresh_values, match, replace_values
from parakit.integrations.transformers.skeleton import Found, Skeleton, models_in
from parakit.tensors.compat.state import unwrapped_names
from parakit.tensors.describe import is_distributed
from parakit.tensors.groups import current_world_size, default_device


def presented(
    path: PathLike | Checkpoint, state: Any, rename: Rename | None, *, cast: bool
) -> Presentation | None:
    """None unless the state has a transformers model, and the path is of a Hugging Face folder."""
    models = list(_models_of(state, ""))
    stored = _open_if_pretrained(path) if models else None
    if stored is None:
        return None
    if rename is not None:
        renamed = leaves(rename_tree(stored.tree, rename)[0])
        stored = ConvertedCheckpoint(stored, {name: _copy_of(stored, node.name) for name, node in renamed})
    return Presentation(stored, state, models, cast=cast, is_anywhere=rename is None and len(models) == 1)


class Presentation:
    """`checkpoint` and `state` are what the engine is to load, inside `prepared()`.

    With `is_anywhere`, the folder is the one model's, under whatever key the state has that.
    """

    def __init__(
        self,
        stored: Backend,
        state: Any,
        models: list[tuple[str, nn.Module, Found]],
        *,
        cast: bool,
        is_anywhere: bool,
    ) -> None:
        self._stored, self._cast = stored, cast
        self._recipes: dict[str, Recipe] = {}
        self._taken: set[str] = set()
        self._left_alone: dict[nn.Module, set[str]] = {}
        self._replacements: dict[int, tuple[Tensor, Tensor]] = {}
        self._rules: list[tuple[nn.Module, list[Any]]] = []
        for key, module, found in models:
            self._add(key, module, found, is_anywhere)
        rest = {name: _copy_of(stored, name) for name in stored.tensors if name not in self._taken}
        self.checkpoint = ConvertedCheckpoint(stored, rest | self._recipes)
        self.state = self._narrowed(state) if any(self._left_alone.values()) else state

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Makes the changes to the models that `from_pretrained` makes, and undoes them if the load fails."""
        undo = []
        try:
            for tensor, values in self._replacements.values():
                old = tensor.data
                replace_values(tensor, values)
                undo.append((tensor, old))
            yield
        except BaseException:
            for tensor, old in undo:
                replace_values(tensor, old)
            raise
        for model, rules in self._rules:
            compat.remember_rules(model, rules)

    def _add(self, key: str, module: nn.Module, found: Found, is_anywhere: bool) -> None:
        stored, skeleton = self._stored.tensors, Skeleton(found.model)
        entries = module_entries(module).by_name
        own = {name for name in entries if name.startswith(found.owner_prefix)}
        scopes = [key + found.owner_prefix]
        if is_anywhere and key and not found.owner_prefix:
            scopes = [key, ""] if any(name.startswith(key) for name in stored) else [""]
        if _is_adapter(self._stored):
            self._add_adapter(key, scopes[0], module, found, own)
            return
        live = {
            name: [n for n in peft.with_copies(found.prefix + live_name, found.owner) if n in entries]
            for name, live_name in skeleton.live_names.items()
        }
        adapters = own.difference(*live.values()) if found.has_adapter else set()
        wrapped = {found.prefix + new for old, new in skeleton.live_names.items() if old != new}
        if any(key + name in stored for name in adapters | wrapped):
            return  # It was saved, or has been renamed, with peft's own names.
        self._left_alone.setdefault(module, set()).update(adapters)
        self._keep_float32(skeleton, {n: [entries[m] for m in live[n]] for n in live})
        matches = {scope: match(skeleton.model, stored, cast=self._cast, prefix=scope) for scope in scopes}
        scope = max(scopes, key=lambda scope: len(matches[scope].recipes))
        result = matches[scope]
        recipes = result.recipes | self._fill_gaps(skeleton, found, result.excused)
        for name, recipe in recipes.items():
            self._recipes |= {key + alias: recipe for alias in live.get(name, [found.prefix + name])}
        self._left_alone[module].update(a for n in result.excused if n not in recipes for a in live[n])
        self._taken.update(name for name in stored if name.startswith(scope))
        self._report(key + found.owner_prefix, scope, result.unexpected)
        self._rules.append((found.model, result.rules_used))

    def _add_adapter(self, key: str, scope: str, module: nn.Module, found: Found, own: set[str]) -> None:
        stored = [name.removeprefix(scope) for name in self._stored.tensors if name.startswith(scope)]
        if not hasattr(found.owner, "peft_config"):
            raise CheckpointError(
                f"{self._stored.path} holds a peft adapter, but the {type(found.model).__name__} has none. "
                "Add one before pk.shard, or use pk.from_pretrained(base, mesh, adapter=folder)."
            )
        adapter = peft.active_adapter(found.owner)
        live = peft.adapter_names(found.owner, adapter, embeddings=False)
        live |= {
            n: m for n, m in peft.adapter_names(found.owner, adapter, embeddings=True).items() if n in stored
        }
        for name in stored:
            if name in live:
                self._recipes[key + found.owner_prefix + live[name]] = _copy_of(self._stored, scope + name)
        self._taken.update(scope + name for name in stored)
        self._report(key + found.owner_prefix, scope, [name for name in stored if name not in live])
        self._left_alone.setdefault(module, set()).update(
            own - {found.owner_prefix + n for n in live.values()}
        )

    def _report(self, prefix: str, scope: str, unexpected: list[str]) -> None:
        """Puts what has no place in a model under its prefix, where the load will list it."""
        for name in unexpected:
            if scope + name in self._stored.tensors:
                shown = prefix + name if prefix + name not in self._recipes else f"{prefix}{name}~1"
                self._recipes[shown] = _copy_of(self._stored, scope + name)

    def _keep_float32(self, skeleton: Skeleton, live: Mapping[str, list[Tensor]]) -> None:
        narrow = []
        for name in compat.kept_in_float32(skeleton.model, skeleton.model.dtype):
            for tensor in live.get(name, ()):
                if tensor.itemsize >= 4:
                    continue
                # Whatever reduces a parameter's gradient over the ranks holds on to it as it is.
                is_free = tensor.is_meta or not isinstance(tensor, nn.Parameter) or current_world_size() == 1
                if is_free and not is_distributed(tensor):
                    self._replacements[id(tensor)] = tensor, tensor.detach().float()
                    copy = skeleton.model.get_parameter_or_buffer(name)
                    replace_values(copy, copy.detach().float())
                else:
                    narrow.append(name)
        if narrow:
            warnings.warn(
                f"transformers keeps {format_count(len(narrow), 'tensor')} such as {narrow[0]!r} in float32, "
                f"but the model was sharded with them in {dtype_name(skeleton.model.dtype)}. Build it with "
                "pk.from_pretrained, or make them float32 before pk.shard.",
                stacklevel=1,
            )

    def _fill_gaps(self, skeleton: Skeleton, found: Found, excused: list[str]) -> dict[str, Recipe]:
        """Initialises what no folder has: buffers that are not persistent, and the `excused` tensors."""
        buffers = dict(found.model.named_buffers(remove_duplicate=False))
        buffers = dict(zip(unwrapped_names(found.model, buffers), buffers.values(), strict=True))
        saved = skeleton.model.state_dict()
        unset = {
            name: buffers[live]
            for name, live in skeleton.live_names.items()
            if name not in saved and live in buffers and buffers[live].is_meta
        }
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # All ranks must draw the same.
            values = fresh_values(skeleton.model, [*unset, *excused])
        for name in unset.keys() & values.keys():
            self._replacements[id(unset[name])] = unset[name], values[name].to(default_device())
        return {
            name: Recipe(tuple(value.shape), dtype_name(value.dtype), (), partial(_constant, value))
            for name, value in values.items()
            if name not in unset
        }

    def _narrowed(self, state: Any) -> Any:
        if isinstance(state, Mapping):
            return {key: self._narrowed(value) for key, value in state.items()}
        left_alone = self._left_alone.get(state) if isinstance(state, nn.Module) else None
        return Selection(state, lambda name, _: name not in left_alone) if left_alone else state


def _is_adapter(stored: Backend) -> bool:
    return any(stored.file_of(name, 0).startswith("adapter_model") for name in list(stored.tensors)[:1])


def _constant(value: Tensor, read: ReadBox) -> dict[str, np.ndarray]:
    return {"": as_raw(value)}


def _copy_of(stored: Backend, name: str) -> Recipe:
    return Recipe.copy_of(name, stored.tensors[name].shape, stored.tensors[name].dtype)


def _models_of(state: Any, path: str) -> Iterator[tuple[str, nn.Module, Found]]:
    """Each transformers model, with the module of the state that holds it and that module's prefix."""
    if isinstance(state, nn.Module):
        found = models_in(state.model if isinstance(state, Selection) else state)
        yield from ((f"{path}." if path else "", state, model) for model in found)
    elif isinstance(state, Mapping):
        for key, value in state.items():
            if isinstance(value, nn.Module | Mapping):
                yield from _models_of(value, join(path, key))


def _open_if_pretrained(path: PathLike | Checkpoint) -> Backend | None:
    """Any other checkpoint is left for the engine to open."""
    if not isinstance(path, Checkpoint):
        storage = storage_for(path)
        try:
            if main_file(storage.entries()) is None:
                return None
        except NotADirectoryError:
            if not is_hub_file(name := split(storage)[1]) and name != CONFIG:
                return None
        except OSError:
            return None
    stored = open_backend(path)
    if isinstance(stored, ConvertedCheckpoint) or stored.format not in (
        "huggingface",
        "safetensors",
        "torch",
    ):
        return None
    # One file counts if it is named as a model's, and lies beside its config.
    is_pretrained = stored.format == "huggingface" or (
        is_hub_file(stored.path.rpartition("/")[2])
        and not {CONFIG, ADAPTER_CONFIG}.isdisjoint(stored.storage.entries())
    )
    return stored if is_pretrained and not stored.values else None
