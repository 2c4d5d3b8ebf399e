"""Writes a live model, sharded or not, as a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parakit.checkpoint.agreement.peers import GroupPeers
from parakit.checkpoint.formats.converted.export import specs_of_recipes
from parakit.checkpoint.formats.converted.recipes import Assembler, ReadBox, Recipe
from parakit.checkpoint.formats.safetensors.hub_export import HubFolder
from parakit.checkpoint.io.memory import as_raw, as_tensor
from parakit.checkpoint.state.live import examine, module_entries
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import dtype_name
from parakit.geometry.spec import TensorSpec
from parakit.integrations import peft
from parakit.integrations.transformers import compat
from parakit.integrations.transformers.building import build
from parakit.integrations.transformers.exporting import (
    Held,
    adapter_folder,
    config_files,
    does_not_fit,
    files_of,
    misfits,
    model_folder,
    the_model_in,
)
from parakit.integrations.transformers.gathering import Gathering
from parakit.integrations.transformers.skeleton import Skeleton
from parakit.tensors.compat.state import unwrapped_names
from parakit.tensors.describe import is_distributed


class LiveModel:
    """Every rank makes one. `folder` is for the rank that writes, and reads through `gathering`."""

    def __init__(self, module: nn.Module, peers: GroupPeers) -> None:
        self._module, self._found = module, the_model_in(module)
        self._tensors = {n: v for n, v in module_entries(module).by_name.items() if isinstance(v, Tensor)}
        self.specs: dict[str, TensorSpec] = {}
        self._identities: dict[str, Hashable] = {}
        members = set(peers.members)
        for name, tensor in self._tensors.items():
            examined = examine(tensor)
            if isinstance(examined, str) or examined.is_meta:
                reason = examined if isinstance(examined, str) else "is on the meta device, and has no values"
                raise CheckpointError(f"Cannot save {name!r}: it {reason}.")
            if is_distributed(tensor) and not members.issuperset(examined.spec.layout.mesh.ranks):
                raise CheckpointError(
                    f"{name!r} lies on {examined.spec.layout.mesh}, and the group lacks some of those ranks. "
                    "Call save_pretrained on all of them."
                )
            self.specs[name], self._identities[name] = examined.spec, examined.identity
        self.gathering = Gathering(self._tensors, peers)

    def outline(self) -> list[tuple[str, tuple[int, ...], str]]:
        """What all ranks must have alike."""
        return [(name, spec.shape, spec.dtype) for name, spec in self.specs.items()]

    def folder(self, *, merge: bool, strict: bool) -> HubFolder:
        owner = self._found.owner
        if self._found.has_adapter and not merge:
            held = Held(self.specs, self._identities, self.gathering.read)
            names = peft.adapter_names(owner, peft.active_adapter(owner))
            return adapter_folder(names, held, files_of(self._module))
        if merge and not peft.is_adapted(self._found.model):
            raise CheckpointError("merge=True merges a peft adapter's layers, and this model has none.")

        skeleton = Skeleton(self._found.model, trained=True)
        model, held = skeleton.model, self._held(skeleton)
        if strict:
            with suppress(TypeError):  # A class whose constructor needs more than a config cannot be checked.
                described = build(type(model), model.config, model.dtype)
                if problems := misfits(described, held.specs):
                    way_out = "Bring model.config up to date, or pass strict=False to save it as it is."
                    raise does_not_fit(described, problems, way_out)
        ties = compat.declared_ties(model)
        is_untied = merge and ties and all(held.identities[a] != held.identities[b] for a, b in ties.items())
        changes: dict[str, Any] = {"tie_word_embeddings": False} if is_untied else {}
        return model_folder(model, held, config_files(model, **changes))

    def _held(self, skeleton: Skeleton) -> Held:
        """The tensors of the model without peft's wrappers, with any adapter merged into them."""
        layers = {}
        for path, layer in self._found.model.named_modules(remove_duplicate=False):
            if peft.is_tuned_layer(layer):
                layers[unwrapped_names(self._found.model, [path])[0]] = partial(self._merged, layer)
        recipes: dict[str, Recipe] = {}
        identities: dict[str, Hashable] = {}
        for name in skeleton.model.state_dict():
            inner = skeleton.live_names.get(name, name)
            live, (layer, is_tuned, key) = self._found.prefix + inner, inner.partition(".base_layer.")
            if live not in self.specs:
                continue
            spec = self.specs[live]
            if is_tuned:
                key = key.replace("base_layer.", "")
                recipes[name], identities[name] = Recipe(spec.shape, spec.dtype, (), layers[layer], key), name
            else:
                recipes[name], identities[name] = (
                    Recipe.copy_of(live, spec.shape, spec.dtype),
                    self._identities[live],
                )
        assembler = Assembler(self.gathering.read)
        return Held(
            specs_of_recipes(recipes), identities, lambda name, box: assembler.read(recipes[name], box)
        )

    def _merged(self, layer: nn.Module, read: ReadBox) -> dict[str, np.ndarray]:
        names = {id(tensor): name for name, tensor in self._tensors.items()}

        def whole(tensor: Tensor) -> Tensor:
            if id(tensor) not in names:  # A buffer that is not persistent.
                return tensor.detach().to("cpu", copy=True)
            raw = read(names[id(tensor)], Box.whole(tensor.shape))
            return as_tensor(raw, dtype_name(tensor.dtype)).clone()

        with torch.no_grad():
            return {name: as_raw(value) for name, value in peft.merged(layer, whole).state_dict().items()}
