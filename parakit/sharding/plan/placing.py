"""Where a tensor lies, while a plan is being resolved."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor, nn

from parakit.geometry.layout import Layout
from parakit.geometry.spec import TensorSpec
from parakit.sharding.plan.rules import TensorRule


@dataclass(eq=False)
class Placing:
    """A TensorRule in the making."""

    name: str
    tensor: Tensor
    split: Layout
    layout: Layout
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    spanned: tuple[str, ...] = ()
    unit: nn.Module | None = None
    is_gathered: bool = False

    def rule(self, names: dict[nn.Module, str]) -> TensorRule:
        owners = tuple((names[module], attribute) for module, attribute in self.owners)
        spec = TensorSpec(self.tensor.shape, self.tensor.dtype, self.layout)
        unit = None if self.unit is None else names[self.unit]
        return TensorRule(owners, spec, self.split, self.spanned, unit, self.is_gathered)
