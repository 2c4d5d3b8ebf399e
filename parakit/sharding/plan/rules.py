"""What a plan does to one model, as immutable and hashable values that refer to it only by name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from parakit.geometry.layout import Layout
from parakit.geometry.spec import TensorSpec
from parakit.sharding.plan.pipeline import Stage
from parakit.sharding.plan.styles import Style

# "split" has the whole shape and carries its layout. A "share" is this rank's bare part of it.
Activations = Literal["whole", "split", "share"]


@dataclass(frozen=True)
class TensorRule:
    """Where one parameter or buffer lies."""

    owners: tuple[tuple[str, str], ...]  # Names of a module and of its attribute. A tie has several.
    spec: TensorSpec  # As it is stored.
    split: Layout  # As the styles leave it, and as its layer computes with it.
    spanned: tuple[str, ...] = ()  # The axes over which its own layer communicates.
    unit: str | None = None
    is_gathered: bool = False  # It has a Layout of its own, and is made whole for use.

    @property
    def name(self) -> str:
        return ".".join(self.owners[0]).removeprefix(".")


@dataclass(frozen=True)
class LayerRule:
    """How one module runs."""

    name: str
    tensors: tuple[TensorRule, ...] = ()
    style: Style | None = None
    takes: Activations = "whole"
    returns: Activations = "whole"
    feeds: str | None = None  # The Rowwise layer that the output goes to, as far as names and sizes tell.
    output: Layout | None = None
    is_output_local: bool = False
    is_unit: bool = False
    is_recomputed: bool = False
    # Under `sequence` or `context`, the dim of the positions: in the input of a block and the ids of a table,
    # which are split along it, and in the output of a Rowwise layer, which is reduce-scattered along it.
    sequence_dim: int | None = None


@dataclass(frozen=True, repr=False)
class Rules:
    """A rule for each module, in the model's order. `rules[name]` is that of one."""

    layers: tuple[LayerRule, ...]
    stages: tuple[Stage, ...] = ()

    @property
    def tensors(self) -> tuple[TensorRule, ...]:
        """The rule of each tensor, once."""
        return tuple({rule.owners: rule for layer in self.layers for rule in layer.tensors}.values())

    def __getitem__(self, name: str) -> LayerRule:
        for layer in self.layers:
            if layer.name == name:
                return layer
        raise KeyError(name)

    def __repr__(self) -> str:
        styled = sum(layer.style is not None for layer in self.layers)
        units = sum(layer.is_unit for layer in self.layers)
        return f"<Rules for {len(self.layers)} modules; with a style: {styled}; units: {units}>"
