"""A description of how to shard a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Axes, Mesh
from parakit.geometry.spec import ModelSpecs
from parakit.geometry.text import format_ranks
from parakit.planning.dry_run import DryRun
from parakit.sharding.parallel.marks import plan_of
from parakit.sharding.plan.resolution import resolve
from parakit.sharding.plan.styles import Colwise, Rowwise, Style, Tablewise
from parakit.sharding.plan.units import ModuleRule, check_rule
from parakit.sharding.simulate.estimate import estimate
from parakit.tensors.describe import specs_of

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class ShardingPlan:
    """How to shard a model over a mesh. It is a plain value: `shard` applies it.

    Args:
        mesh: The ranks.
        styles: A style for each pattern of module names, or a Layout for each pattern of parameter names.
            `*` stands for any text, dots included.
        fully_shard: The axis along which FSDP splits parameters, gradients and optimizer state.
        units: The modules that FSDP gathers one at a time: classes, a size or a predicate. The root is one.
        replicate: A data-parallel axis with whole copies. Beside `fully_shard` it gives HSDP.
        batch: The axes along which ranks bring different inputs. By default, the two above.
        grad_reduce: "mean" or "sum" of the ranks' gradients, over the batch axes.
        outputs: A Layout for each pattern of module names. Those modules return DTensors.
        local_outputs: The patterns of `outputs` that return the local tensor instead, or True for all.
        param_dtype: The dtype to gather and compute in, under `fully_shard` or `replicate`.
        reduce_dtype: The dtype to reduce gradients in. By default, `param_dtype`.
        recompute: The modules whose activations are recomputed in the backward pass, chosen as `units` are.

    >>> mlp = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
    >>> styles = {"0": pk.Colwise("tp"), "2": pk.Rowwise("tp")}
    >>> plan = pk.ShardingPlan(pk.Mesh(dp=2, tp=2), styles, fully_shard="dp")
    >>> plan.specs(mlp)["0.weight"].layout
    Layout(Mesh(dp=2, tp=2), ('tp', 'dp'))
    """

    mesh: Mesh
    styles: Mapping[str, Style | Layout] = field(default_factory=dict)
    _: KW_ONLY
    fully_shard: str | None = None
    units: ModuleRule = None
    replicate: str | None = None
    batch: Axes = None
    grad_reduce: Literal["mean", "sum"] = "mean"
    outputs: Mapping[str, Layout] = field(default_factory=dict)
    local_outputs: bool | str | Iterable[str] = ()
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    recompute: ModuleRule = None

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh):
            raise ShardingError(f"A plan starts with a parakit Mesh, such as Mesh(dp=2), not {self.mesh!r}.")
        settle = partial(object.__setattr__, self)
        settle("styles", _patterns(self.styles, "styles", self._check_style))
        settle("outputs", _patterns(self.outputs, "outputs", self._check_layout))
        settle("local_outputs", self._local_patterns())
        settle("units", check_rule(self.units, "units"))
        settle("recompute", check_rule(self.recompute, "recompute"))
        for option in ("fully_shard", "replicate"):
            if not isinstance(axis := getattr(self, option), str | None):
                example = self.mesh.axis_names[0]
                raise ShardingError(f"`{option}` takes one axis, as in {option}={example!r}, not {axis!r}.")
        if self.fully_shard is not None and self.fully_shard == self.replicate:
            raise ShardingError(
                f"Axis {self.replicate!r} cannot both split the parameters and hold whole copies. Keep one "
                "of fully_shard and replicate, or give each its own axis, as in Mesh(rep=2, dp=4)."
            )
        self.mesh.resolve(self.data_axes)
        # The default stays None, so that it follows the data axes through dataclasses.replace.
        settle("batch", None if self.batch is None else self.batch_axes)
        if self.grad_reduce not in ("mean", "sum"):
            raise ShardingError(f"grad_reduce is 'mean' or 'sum', not {self.grad_reduce!r}.")
        self._check_precision()

    @property
    def data_axes(self) -> tuple[str, ...]:
        """The axes of `replicate` and `fully_shard`, in that order."""
        return tuple(axis for axis in (self.replicate, self.fully_shard) if axis is not None)

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes along which ranks bring different inputs, in the mesh's order."""
        chosen = self.mesh.resolve(self.data_axes if self.batch is None else self.batch)
        return tuple(axis for axis in self.mesh.axis_names if axis in chosen)

    def specs(self, model: nn.Module) -> ModelSpecs:
        """What `shard` will do to each tensor of the state dict. The model may be on the meta device."""
        if isinstance(model, nn.Module) and plan_of(model) == self:
            return specs_of(model)
        return resolve(model, self).specs()

    def dry_run(
        self,
        model: nn.Module,
        *,
        optimizer: Callable[..., torch.optim.Optimizer] | None = torch.optim.AdamW,
        tokens: int | None = None,
    ) -> DryRun:
        """The bytes that each rank will hold and send, without processes.

        `optimizer` makes one from a list of parameters: a class, or a `partial` of one with its options.
        `tokens` is the number of rows that one rank brings a step, which tensor-parallel traffic depends on.
        """
        return estimate(resolve(model, self), optimizer, tokens)

    def to_frame(self) -> pd.DataFrame:
        """One row a pattern, with what it does. For the tensors of a model, see `specs`."""
        import pandas as pd

        rows = [(pattern, "styles", repr(style)) for pattern, style in self.styles.items()]
        rows += [(pattern, "outputs", repr(layout)) for pattern, layout in self.outputs.items()]
        return pd.DataFrame(rows, columns=["pattern", "option", "value"])

    def _check_style(self, pattern: str, style: object) -> None:
        if isinstance(style, Colwise | Rowwise):
            self.mesh.resolve(style.axis)
        elif isinstance(style, Layout):
            self._check_layout(pattern, style)
        elif not isinstance(style, Tablewise):
            raise ShardingError(
                f"The style of {pattern!r} must be pk.Colwise(axis), pk.Rowwise(axis), pk.Tablewise(rank) "
                f"or, for a parameter, a Layout. It is {style!r}."
            )
        elif style.rank not in self.mesh:
            raise ShardingError(
                f"Cannot put {pattern!r} on rank {style.rank}: {self.mesh} has "
                f"{format_ranks(self.mesh.ranks)}."
            )

    def _check_layout(self, pattern: str, layout: object) -> None:
        if not isinstance(layout, Layout) or not layout.is_regular or layout.mesh != self.mesh:
            raise ShardingError(
                f"{pattern!r} needs a Layout on the plan's mesh, such as "
                f"{Layout(self.mesh, self.mesh.axis_names[-1])}, not {layout!r}."
            )

    def _local_patterns(self) -> tuple[str, ...]:
        chosen = self.local_outputs
        if isinstance(chosen, bool):
            return tuple(self.outputs) if chosen else ()
        patterns = (chosen,) if isinstance(chosen, str) else tuple(chosen)
        for pattern in patterns:
            if pattern not in self.outputs:
                raise ShardingError(
                    f"local_outputs names {pattern!r}, but the patterns of `outputs` are "
                    f"{list(self.outputs)}. Give it a layout there."
                )
        return patterns

    def _check_precision(self) -> None:
        for option in ("param_dtype", "reduce_dtype"):
            dtype = getattr(self, option)
            if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
                raise ShardingError(f"`{option}` takes a float dtype, such as torch.bfloat16, not {dtype!r}.")
            if dtype is not None and not self.data_axes:
                raise ShardingError(
                    f"`{option}` needs fully_shard or replicate, which keep the parameters in a second "
                    "dtype. For tensor parallelism alone, use torch.autocast."
                )

    def __repr__(self) -> str:
        shown = [repr(self.mesh), *([repr(self.styles)] if self.styles else [])]
        for option in fields(self)[2:]:
            value = getattr(self, option.name)
            default = {} if option.default is MISSING else option.default
            if value != default:
                is_rule = option.name in ("units", "recompute")
                shown.append(f"{option.name}={_format_rule(value) if is_rule else repr(value)}")
        return f"ShardingPlan({', '.join(shown)})"


def _patterns(given: object, option: str, check: Callable[[str, Any], None]) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ShardingError(f"`{option}` is a dict whose keys are patterns of names, not {given!r}.")
    for pattern, value in given.items():
        if not isinstance(pattern, str):
            raise ShardingError(
                f"The keys of `{option}` are names or patterns, such as '*.up', not a "
                f"{type(pattern).__name__}."
            )
        check(pattern, value)
    return dict(given)


def _format_rule(rule: ModuleRule) -> str:
    if isinstance(rule, tuple):
        return f"{{{', '.join(kind.__name__ for kind in rule)}}}"
    return getattr(rule, "__name__", repr(rule))
