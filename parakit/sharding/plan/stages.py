"""Cuts a model into a pipeline's stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.text import format_count
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.patterns import modules_by_name, no_match, select
from parakit.sharding.plan.pipeline import Pipeline, Stage
from parakit.sharding.plan.placing import Placing
from parakit.sharding.plan.segments import Block, Outline, Segment, Use, weight_of
from parakit.sharding.plan.units import has_forward, own_tensors, select_modules
from parakit.tensors.compat.pipelines import is_stored


def place_stages(
    model: nn.Module, plan: PlanOptions, names: dict[nn.Module, str], tensors: list[Placing]
) -> tuple[Stage, ...]:
    """Moves each tensor's layout to the ranks of its stage, or of all the stages that use it."""
    if (pipeline := plan.pipeline) is None:
        return ()
    positions = pipeline.positions(plan.mesh.axis_size(pipeline.axis))
    modules = modules_by_name(model)
    cuts = [_module_named(modules, name) for name in pipeline.cuts or ()]
    outline = Outline(model, cuts)
    blocks = [each for each in outline.order if isinstance(each, Block)]
    _check_enough(model, pipeline, len(blocks), len(positions))
    _check_frame(model, plan, names, outline.frame, tensors)

    if pipeline.cuts is None:
        starts = balanced_starts(_costs(outline.order), len(positions))
    else:
        starts = _given_starts(dict(zip(pipeline.cuts, cuts, strict=True)), blocks, len(positions))
    stage_of = {block: sum(start <= index for start in starts) for index, block in enumerate(blocks)}
    inner = {segment: {stage_of[block]} for block in blocks for segment in block.segments}
    outer = {s: at for s, at in _stages_of_uses(model, outline.order, stage_of).items() if s not in inner}
    _place_by_hand(pipeline, len(positions), {_name(s, names): s for s in outer}, outer)

    holders: dict[Tensor, set[int]] = defaultdict(set)
    for segment, stages in (inner | outer).items():
        for tensor in _tensors(segment):
            holders[tensor].update(positions[stage] for stage in stages)
    everywhere = set(_outside(model, {module for module, attribute in inner | outer if attribute is None}))
    for placed in tensors:
        if placed.tensor in holders and placed.tensor not in everywhere:
            placed.layout = on_positions(placed.layout, pipeline.axis, holders[placed.tensor])
        if (
            placed.unit in outline.frame
        ):  # A stage leaves these modules halfway, and only the root can take that.
            placed.unit = model

    def stage(index: int) -> Stage:
        within, beside = ([s for s, at in part.items() if index in at] for part in (inner, outer))
        listed = (tuple(_name(segment, names) for segment in part) for part in (within, beside))
        return Stage(positions[index], next(listed), next(listed), sum(map(weight_of, within + beside)))

    return tuple(map(stage, range(len(positions))))


def on_positions(layout: Layout, axis: str, positions: Collection[int]) -> Layout:
    """The layout on only those ranks that lie at these positions along an axis."""
    return Layout(narrowed(layout.mesh, axis, tuple(sorted(positions))), *layout.dims)


@lru_cache(maxsize=1024)
def narrowed(mesh: Mesh, axis: str, positions: tuple[int, ...]) -> Mesh:
    """The ranks at these positions along an axis, which keeps its name."""
    ranks = mesh.grid.take(positions, mesh.axis_names.index(axis))
    return Mesh({**mesh.axes, axis: len(positions)}).with_ranks(ranks.flatten().tolist())


def balanced_starts(costs: list[int], stages: int) -> list[int]:
    """Where each later stage starts, so that the dearest is as cheap as can be, and the rest are even."""
    sums = np.cumsum([0.0, *costs])
    spans = sums[None, :] - sums[:, None]  # The cost of a stage, by its start and its end.
    spans[np.tril_indices(len(sums))] = np.inf
    dearest = spans[0]
    for _ in range(stages - 1):
        dearest = np.maximum(dearest[:, None], spans).min(0)
    squares = np.where(spans <= dearest[-1], spans**2, np.inf)
    best, choices = squares[0], []
    for _ in range(stages - 1):
        # Of equal choices the earliest, since early stages hold the most microbatches.
        choices.append((best[:, None] + squares).argmin(0))
        best = (best[:, None] + squares).min(0)
    starts = [len(costs)]
    for chosen in reversed(choices):
        starts.append(int(chosen[starts[-1]]))
    return starts[:0:-1]


def _costs(order: list[Block | Use]) -> list[int]:
    """Each block's, with what runs between it and the next. The first has what comes before it too."""
    costs, counted = [0], set[Segment]()
    for each in order:
        if isinstance(each, Block):
            costs.append(sum(map(weight_of, each.segments)))
        elif not each.among and each.segment not in counted:
            counted.add(each.segment)
            costs[-1] += weight_of(each.segment)
    return [costs[0] + costs[1], *costs[2:]]


def _module_named(modules: dict[str, nn.Module], name: str) -> nn.Module:
    if not (found := set(select(name, modules).values())):
        raise no_match(name, "module", modules)
    if len(found) > 1:
        raise ShardingError(f"A cut comes before one block, but {name!r} matches {len(found)}. Name one.")
    return found.pop()


def _given_starts(cuts: dict[str, nn.Module], blocks: list[Block], stages: int) -> list[int]:
    starts = []
    for name, module in cuts.items():
        within = set(module.modules())
        found = [index for index, block in enumerate(blocks) if any(s[0] in within for s in block.segments)]
        if not found:
            raise ShardingError(
                f"Cannot cut before {name!r}: it is no block. Name a member of a ModuleList or a Sequential "
                "that has parameters."
            )
        starts.append(found[0])
    if len(starts) < stages - 1 or [0, *starts] != sorted({0, *starts}):
        raise ShardingError(
            f"The cuts {list(cuts)} leave a stage without a block. Name the first block of each stage after "
            "the first, once, in the order in which they run."
        )
    return starts


def _stages_of_uses(
    model: nn.Module, order: list[Block | Use], stage_of: dict[Block, int]
) -> dict[Segment, set[int]]:
    """A stage goes on until the next one's first block is called."""
    found: dict[Segment, set[int]] = defaultdict(set)
    stage = 0
    for each in order:
        if isinstance(each, Block):
            stage = stage_of[each]
        else:
            found[each.segment].update([stage_of[block] for block in each.among] or [stage])
    # A model with a tower for images looks its tokens up before that, through this method.
    with suppress(AttributeError, NotImplementedError):
        table = model.get_input_embeddings()  # type: ignore[operator]
        for (module, attribute), stages in found.items():
            if attribute is None and table in module.modules():
                stages.add(0)
    return found


def _place_by_hand(
    pipeline: Pipeline, count: int, segments: dict[str, Segment], found: dict[Segment, set[int]]
) -> None:
    for pattern, stages in (pipeline.place or {}).items():
        assert not isinstance(stages, int)
        if not (matched := select(pattern, segments) | select(f"{pattern}.*", segments)):
            raise no_match(pattern, "module or parameter outside the blocks", segments)
        if not all(-count <= stage < count for stage in stages):
            raise ShardingError(f"`place` puts {pattern!r} on {stages}, but the stages are 0 to {count - 1}.")
        found.update({segment: {stage % count for stage in stages} for segment in matched.values()})


def _check_enough(model: nn.Module, pipeline: Pipeline, blocks: int, stages: int) -> None:
    if not has_forward(model) or not blocks:
        raise ShardingError(
            f"Cannot cut this {type(model).__name__} into stages: a pipeline needs a model with a forward "
            "and a ModuleList or Sequential of blocks that have parameters. Use fully_shard for this axis."
        )
    if blocks < stages:
        raise ShardingError(
            f"Cannot cut the model into {stages} stages: it has {format_count(blocks, 'block')}. Use fewer "
            f"ranks along {pipeline.axis!r} or fewer stages a rank, or name blocks within those in `cuts`."
        )


def _check_frame(
    model: nn.Module,
    plan: PlanOptions,
    names: dict[nn.Module, str],
    frame: set[nn.Module],
    tensors: list[Placing],
) -> None:
    """Every stage runs the code of the modules around the blocks, so the plan must leave that code alone."""
    assert plan.pipeline is not None
    modules, axis = modules_by_name(model), plan.pipeline.axis
    resharded = {module for pattern in plan.outputs for module in select(pattern, modules).values()} - {model}
    for option, chosen in (
        ("recompute", select_modules(model, plan.recompute, "recompute")),
        ("outputs", resharded),
    ):
        if spanning := sorted(names[module] or "the model" for module in chosen & frame):
            raise ShardingError(
                f"`{option}` takes in {spanning[0]!r}, which holds the blocks that the pipeline deals out to "
                "its stages. Choose the blocks, or modules within them."
            )
    for pattern, layout in plan.outputs.items():
        if any(axis in axes for axes in layout.dims):
            raise ShardingError(f"Cannot split the output of {pattern!r} along {axis!r}: one stage makes it.")
    for placed in tensors:
        if axis in placed.spanned:
            raise ShardingError(
                f"Cannot spread {placed.name!r} along {axis!r}: the ranks of that axis hold different "
                "stages. Split it along another axis, with Colwise or Rowwise."
            )
        if placed.spanned and any(module in frame for module, _ in placed.owners):
            raise ShardingError(
                f"Cannot split {placed.name!r} under a pipeline: its module holds blocks of several stages. "
                "Leave it out of the plan's styles, or move it into a module of its own."
            )


def _name(segment: Segment, names: dict[nn.Module, str]) -> str:
    module, attribute = segment
    return names[module] if attribute is None else f"{names[module]}.{attribute}".removeprefix(".")


def _tensors(segment: Segment) -> list[Tensor]:
    module, attribute = segment
    return [*module.parameters(), *module.buffers()] if attribute is None else [getattr(module, attribute)]


def _outside(module: nn.Module, segments: set[nn.Module]) -> Iterator[Tensor]:
    """The constants that any stage may compute with, such as rotary frequencies."""
    yield from (tensor for name, tensor in own_tensors(module).items() if not is_stored(module, name))
    for child in module.children():
        if child not in segments:
            yield from _outside(child, segments)
