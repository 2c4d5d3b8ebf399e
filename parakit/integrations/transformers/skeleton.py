"""The plain transformers model inside one that is sharded, compiled or adapted by peft."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from parakit.integrations import peft
from parakit.tensors.compat.module_copies import bare_copy
from parakit.tensors.compat.state import unwrapped_names


class Skeleton:
    """`model` is a copy on the meta device, as transformers built it. `live_names` translates its names.

    With `trained`, a module that peft has copied in order to train it stands in place of the original.
    """

    def __init__(self, live: PreTrainedModel, *, trained: bool = False) -> None:
        def on_meta(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        model, names = bare_copy(live, on_meta, lambda module: peft.wrapped_child(module, trained=trained))
        self.model = cast(PreTrainedModel, model)
        self.live_names = dict(zip(names, unwrapped_names(live, names.values()), strict=True))


class Found(NamedTuple):
    """A transformers model in a module. `owner` is its PeftModel, or itself. Prefixes end with a dot."""

    model: PreTrainedModel
    prefix: str
    owner: Any
    owner_prefix: str

    @property
    def has_adapter(self) -> bool:
        return peft.is_peft_model(self.owner) or peft.is_adapted(self.model)


def models_in(module: nn.Module) -> Iterator[Found]:
    """The outermost transformers models, with the prefixes that their names have in a checkpoint."""

    def unwrapped(path: str) -> str:
        return unwrapped_names(module, [f"{path}x"])[0].removesuffix("x")

    def walk(child: nn.Module, path: str, owner: tuple[nn.Module, str] | None) -> Iterator[Found]:
        if isinstance(child, PreTrainedModel):
            holder, holder_path = owner or (child, path)
            yield Found(child, unwrapped(path), holder, unwrapped(holder_path))
            return
        owner = owner or ((child, path) if peft.is_peft_model(child) else None)
        for name, inner in child.named_children():
            yield from walk(inner, f"{path}{name}.", owner)

    return walk(module, "", None)
