"""The wrappers that peft puts in a layer's place. They are known by their children, with no import."""

from __future__ import annotations

from torch import nn

from parakit.errors import ShardingError
from parakit.sharding.plan.layers import is_linear
from parakit.sharding.plan.styles import Style


def wrapped_layers(module: nn.Module) -> list[nn.Module]:
    """The layers that a wrapper stands for: the one that it adapts, or the original and its trained copies.

    Any other module stands for itself.
    """
    children = dict(module.named_children())
    if "base_layer" in children:
        return wrapped_layers(children["base_layer"])
    if "original_module" in children and "modules_to_save" in children:
        return [children["original_module"], *children["modules_to_save"].children()]
    return [module]


def adapter_halves(name: str, wrapper: nn.Module, style: Style) -> list[nn.Module]:
    """The low-rank layers that are split as the wrapper's base layer is. Their other halves stay whole."""
    children = dict(wrapper.named_children())
    if "base_layer" not in children or not is_linear(children["base_layer"]):
        return []
    if variants := getattr(wrapper, "lora_variant", None):
        kind = type(next(iter(variants.values()))).__name__
        raise ShardingError(
            f"Cannot apply {style} to {name!r}: its adapter is a {kind}, and only plain LoRA can be split. "
            "Leave it out of the plan's styles; fully_shard takes any adapter."
        )
    return list(children[style.adapter_half].children()) if style.adapter_half in children else []
