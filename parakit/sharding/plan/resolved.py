"""A plan's rules, bound to the modules and tensors of a live model."""

from __future__ import annotations

from torch import Tensor, nn

from parakit.geometry.layout import Layout
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.rules import Rules, TensorRule


class Placed:
    """One parameter or buffer, with the values of its TensorRule."""

    def __init__(self, rule: TensorRule, modules: dict[str, nn.Module]) -> None:
        self.name, self.spec, self.layout = rule.name, rule.spec, rule.spec.layout
        self.split, self.spanned, self.is_gathered = rule.split, rule.spanned, rule.is_gathered
        self.owners = [(modules[module], attribute) for module, attribute in rule.owners]
        self.unit = None if rule.unit is None else modules[rule.unit]
        self.tensor = self.current()

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    def current(self) -> Tensor:
        """The tensor that the model has in this place now."""
        return getattr(*self.owners[0])

    def install(self, tensor: Tensor) -> None:
        for module, attribute in self.owners:
            setattr(module, attribute, tensor)


class Resolved:
    """A model and its rules. Specs, dry runs and `shard` all read this one result."""

    def __init__(
        self, model: nn.Module, plan: PlanOptions, rules: Rules, names: dict[nn.Module, str]
    ) -> None:
        self.model, self.plan, self.rules, self.names = model, plan, rules, names
        self.layers = dict(zip(names, rules.layers, strict=True))
        modules = {name: module for module, name in names.items()}
        self.placed = [Placed(rule, modules) for rule in rules.tensors]
        self.styles = {module: rule.style for module, rule in self.layers.items() if rule.style is not None}
        self.units = [module for module, rule in self.layers.items() if rule.is_unit]
        self.recomputed = [module for module, rule in self.layers.items() if rule.is_recomputed]

    def specs(self) -> ModelSpecs:
        by_tensor = {placed.tensor: placed for placed in self.placed}
        state = self.model.state_dict(keep_vars=True)
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        first = {tensor: name for name, tensor in reversed(tensors.items())}
        whole = Layout(self.plan.mesh)
        return ModelSpecs(
            {
                name: by_tensor[t].spec if t in by_tensor else TensorSpec(t.shape, t.dtype, whole)
                for name, t in tensors.items()
            },
            ties={name: first[t] for name, t in tensors.items() if first[t] != name},
            buffers=[name for name, t in tensors.items() if not isinstance(t, nn.Parameter)],
            frozen=[
                name for name, t in tensors.items() if isinstance(t, nn.Parameter) and not t.requires_grad
            ],
        )

    def parameters_by_unit(self) -> dict[nn.Module | None, list[Placed]]:
        """The parameters of each unit, and under None those of no unit."""
        members: dict[nn.Module | None, list[Placed]] = {unit: [] for unit in (None, *self.units)}
        for placed in self.placed:
            if placed.is_parameter:
                members[placed.unit].append(placed)
        return members

    def real_axes(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        """Those that have more than one rank."""
        return tuple(axis for axis in axes if self.plan.mesh.axis_size(axis) > 1)

    def lockstep_axes(self) -> tuple[str, ...]:
        """The axes along which ranks work together on one input."""
        spanned = {axis for placed in self.placed for axis in placed.spanned}
        together = spanned.difference(self.plan.batch_axes)
        return self.real_axes(tuple(axis for axis in self.plan.mesh.axis_names if axis in together))

    def axes_within(self, module: nn.Module) -> tuple[str, ...]:
        """The axes along which ranks communicate during a module's forward."""
        inner = set(module.modules())
        used = {axis for p in self.placed if any(m in inner for m, _ in p.owners) for axis in p.spanned}
        if self.plan.fully_shard and inner.intersection(self.units) - {module}:
            used.update(self.plan.shard_axes)
        return tuple(axis for axis in self.plan.mesh.axis_names if axis in used)
