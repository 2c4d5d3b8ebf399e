"""What a sharding plan says, before it meets a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from functools import partial
from typing import Any, Literal

import torch

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Axes, Mesh
from parakit.sharding.plan.pipeline import Pipeline
from parakit.sharding.plan.styles import Style
from parakit.sharding.plan.units import ModuleRule, check_rule


@dataclass(frozen=True, repr=False)
class PlanOptions:
    """The fields of a ShardingPlan, checked. They are all that resolving it needs."""

    mesh: Mesh
    styles: Mapping[str, Style | Layout] = field(default_factory=dict)
    _: KW_ONLY
    fully_shard: Axes = None
    units: ModuleRule = None
    replicate: str | None = None
    batch: Axes = None
    grad_reduce: Literal["mean", "sum"] = "mean"
    outputs: Mapping[str, Layout] = field(default_factory=dict)
    local_outputs: bool | str | Iterable[str] = ()
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    recompute: ModuleRule = None
    sequence: str | None = None
    context: str | None = None
    pipeline: Pipeline | None = None
    microbatches: int = 1
    reduce_once: bool = True
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh):
            raise ShardingError(f"A plan starts with a parakit Mesh, such as Mesh(dp=2), not {self.mesh!r}.")
        settle = partial(object.__setattr__, self)
        settle("styles", _patterns(self.styles, "styles", self._check_style))
        settle("outputs", _patterns(self.outputs, "outputs", self._check_layout))
        settle("local_outputs", self._local_patterns())
        settle("units", check_rule(self.units, "units"))
        settle("recompute", check_rule(self.recompute, "recompute"))
        if isinstance(self.fully_shard, tuple | list):
            axes = self.shard_axes
            settle("fully_shard", axes if len(axes) > 1 else next(iter(axes), None))
        for option in ("fully_shard", "replicate", "sequence", "context"):
            takes_several = option == "fully_shard" and isinstance(self.fully_shard, tuple)
            if not takes_several and not isinstance(axis := getattr(self, option), str | None):
                example = self.mesh.axis_names[0]
                raise ShardingError(f"`{option}` takes one axis, as in {option}={example!r}, not {axis!r}.")
        if self.replicate in self.shard_axes:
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
        self._check_sequences()
        self._check_pipeline()

    @property
    def shard_axes(self) -> tuple[str, ...]:
        """The axes of `fully_shard`, in the mesh's order."""
        return self._in_order(self.fully_shard)

    @property
    def replica_axes(self) -> tuple[str, ...]:
        """The data axes that hold whole copies: `replicate`, and `context` unless FSDP splits along it."""
        named = {self.replicate, self.context} - {None, *self.shard_axes}
        return self._in_order([axis for axis in named if axis is not None])

    @property
    def data_axes(self) -> tuple[str, ...]:
        """The axes over which gradients are averaged: the replica axes, and then the shard axes."""
        return (*self.replica_axes, *self.shard_axes)

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes along which ranks bring different inputs, in the mesh's order."""
        default = [axis for axis in self.data_axes if axis != self.context]
        return self._in_order(default if self.batch is None else self.batch)

    @property
    def microbatch_count(self) -> int:
        """The parts in which `forward_backward` runs a rank's rows. A pipeline has at least one a rank."""
        if self.pipeline is None or self.microbatches > 1:
            return self.microbatches
        return self.pipeline.microbatches or self.mesh.axis_size(self.pipeline.axis)

    def _in_order(self, axes: Axes) -> tuple[str, ...]:
        chosen = self.mesh.resolve(axes)
        return tuple(axis for axis in self.mesh.axis_names if axis in chosen)

    def _check_style(self, pattern: str, style: object) -> None:
        if isinstance(style, Style):
            style.axes(self.mesh)
        elif isinstance(style, Layout):
            self._check_layout(pattern, style)
        else:
            raise ShardingError(
                f"The style of {pattern!r} must be pk.Colwise(axis), pk.Rowwise(axis), pk.Tablewise(rank) "
                f"or, for a parameter, a Layout. It is {style!r}."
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

    def _check_sequences(self) -> None:
        for option in ("sequence", "context"):
            if (axis := getattr(self, option)) is not None and self.mesh.resolve(axis)[0] in self.batch_axes:
                raise ShardingError(
                    f"The ranks along {option}={axis!r} split one sequence, so they cannot also bring "
                    "different rows. Give the batch an axis of its own, as in Mesh(dp=2, cp=2)."
                )
        if self.sequence is not None and self.sequence in self.data_axes:
            raise ShardingError(
                f"sequence={self.sequence!r} goes along the axis of Colwise and Rowwise, which cannot also "
                "be that of context, fully_shard or replicate. Give each its own axis."
            )

    def _check_pipeline(self) -> None:
        if type(self.microbatches) is not int or self.microbatches < 1:
            raise ShardingError(f"`microbatches` is a number of parts, such as 4, not {self.microbatches!r}.")
        if not isinstance(self.reduce_once, bool):
            raise ShardingError(f"`reduce_once` is True or False, not {self.reduce_once!r}.")
        if (pipeline := self.pipeline) is None:
            return
        if not isinstance(pipeline, Pipeline):
            raise ShardingError(f"`pipeline` takes a pk.Pipeline, such as Pipeline('pp'), not {pipeline!r}.")
        if self.mesh.resolve(pipeline.axis)[0] in (*self.data_axes, *self.batch_axes, self.sequence):
            raise ShardingError(
                f"The ranks along {pipeline.axis!r} hold different stages, so that axis can have no other "
                "role. Give the pipeline an axis of its own, as in Mesh(pp=2, dp=2)."
            )
        if self.microbatches > 1 and pipeline.microbatches not in (None, self.microbatches):
            raise ShardingError("The plan and its Pipeline have different `microbatches`. Keep one.")

    def __hash__(self) -> int:
        values = (getattr(self, option.name) for option in fields(self) if option.compare)
        return hash(tuple(frozenset(v.items()) if isinstance(v, dict) else v for v in values))

    def __repr__(self) -> str:
        shown = [repr(self.mesh), *([repr(self.styles)] if self.styles else [])]
        for option in fields(self)[2:]:
            value = getattr(self, option.name)
            default = {} if option.default is MISSING else option.default
            if value != default and option.compare:
                is_rule = option.name in ("units", "recompute")
                shown.append(f"{option.name}={_format_rule(value) if is_rule else repr(value)}")
        return "\n".join([f"ShardingPlan({', '.join(shown)})", *(f"# {note}" for note in self.notes)])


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
