"""Divides a model into blocks and what lies around them, in the order in which they probably run.

The order only decides where tensors are stored. A stage that reaches one that it lacks raises an error.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import nn

from parakit.sharding.plan.mentions import Mention, mentions
from parakit.sharding.plan.units import has_forward, own_tensors
from parakit.tensors.compat.pipelines import is_stored

# A module that is called, or a tensor of one that is not, by its attribute.
Segment = tuple[nn.Module, str | None]
# A list that is this many times lighter than the heaviest, such as a head's layers, is not cut.
_LIGHTER = 20


@dataclass(frozen=True)
class Block:
    """What a cut can come before. It has several segments if a loop runs over several lists at once."""

    segments: tuple[Segment, ...]


@dataclass(frozen=True)
class Use:
    """A segment outside the blocks, with the blocks between which it runs if it is in their loop."""

    segment: Segment
    among: tuple[Block, ...] = ()


def weight_of(segment: Segment) -> int:
    """The parameters that a row is multiplied by. A lookup in a table costs next to nothing."""
    module, attribute = segment
    if attribute is not None:
        return 0
    layers = (inner for inner in module.modules() if not isinstance(inner, nn.Embedding | nn.EmbeddingBag))
    return sum(param.numel() for layer in layers for param in layer.parameters(recurse=False))


class Outline:
    """`order` has each block once, and each use of another segment. `frame` are the modules around them."""

    def __init__(self, model: nn.Module, cuts: Collection[nn.Module]) -> None:
        self._cuts = set(cuts)
        lists = dict(self._lists_in(model))
        heaviest = max(lists.values(), default=0)
        self._lists = {
            found
            for found, weight in lists.items()
            if weight * _LIGHTER >= heaviest or not self._cuts.isdisjoint(found.modules())
        }
        self.frame: set[nn.Module] = set()
        self._find_frame(model)
        self._within: dict[nn.Module, nn.Module] = {}  # The outermost module outside the frame around each.
        for child in (
            child for module in model.modules() if module in self.frame for child in module.children()
        ):
            for inner in child.modules() if child not in self.frame else ():
                self._within.setdefault(inner, child)
        self._members = {member for found in self._lists for member in found.children()} - self.frame
        self._seen: set[tuple[nn.Module, str]] = set()
        self._placed: set[Segment] = set()
        self.order = self._expand(model, "forward") if self._lists else []

    def _lists_in(self, module: nn.Module) -> Iterator[tuple[nn.Module, int]]:
        children, total = dict(module.named_children()), None
        is_numbered = isinstance(module, nn.ModuleDict) and all(map(str.isdigit, children))
        if is_numbered or isinstance(module, nn.ModuleList | nn.Sequential):
            weights = [weight_of((child, None)) for child in children.values() if _has_state(child)]
            if len(weights) > 1:
                yield module, (total := sum(weights))
        for name, child in children.items():
            if any(inner in self._cuts for inner in itertools.islice(child.modules(), 1, None)) or (
                "expert" not in name.lower() and (total is None or _is_trunk(child, total))
            ):
                yield from self._lists_in(child)

    def _find_frame(self, module: nn.Module) -> bool:
        if any([module in self._lists, *map(self._find_frame, module.children())]):
            self.frame.add(module)
        return module in self.frame

    def _expand(self, module: nn.Module, method: str) -> list[Block | Use]:
        """What a call of a module of the frame runs. One that is named again adds nothing."""
        if (module, method) in self._seen:
            return []
        self._seen.add((module, method))
        found: list[Block | Use] = []
        if module not in self._lists and has_forward(module):
            named = list(mentions(module, method))
            looped = {mention.module for mention in named if mention.loop is not None} & self._lists
            named = [mention for mention in named if mention.loop is not None or mention.module not in looped]
            for loop, group in itertools.groupby(named, key=lambda mention: mention.loop):
                found += (self._in_turn if loop is None else self._in_loop)(list(group))
        if method != "forward":
            return found
        # What was not named goes before or after the rest, as it was defined.
        before: list[Block | Use] = self._unplaced([(module, name) for name in stored_names(module)])
        side = before
        for child in module.children():
            if child in self.frame:
                side = found
                side += self._expand(child, "forward")
            elif child in self._members:
                side += self._as_block(segments_of(child))
            else:
                side += self._unplaced(segments_of(child))
        return before + found

    def _in_turn(self, named: list[Mention]) -> list[Block | Use]:
        found: list[Block | Use] = []
        for module, attribute, _ in named:
            if module in self.frame and attribute not in own_tensors(module):
                found += self._expand(module, "forward" if module in self._lists else attribute or "forward")
            elif module in self.frame:
                found += self._uses([(module, attribute)] if attribute in stored_names(module) else [])
            elif (outer := self._within.get(module)) is not None and outer not in self._members:
                parts = segments_of(outer)
                found += self._uses([part for part in parts if module in part[0].modules()] or parts)
        return found

    def _in_loop(self, named: list[Mention]) -> list[Block | Use]:
        runs = [run for mention in named if (run := self._in_turn([mention]))]
        leader = max(runs, key=_weight_of_blocks, default=[])
        count = sum(isinstance(each, Block) for each in leader)
        if not count:
            return [each for run in runs for each in run]
        if count < len(leader):  # A loop around a whole stack.
            blocks, zipped = [each for each in leader if isinstance(each, Block)], [leader]
        else:
            zipped = [run for run in runs if [type(each) for each in run] == [Block] * count]
            blocks = [Block(sum(map(_segments, row), ())) for row in zip(*zipped, strict=True)]
            leader = [*blocks]
        rest = [each for run in runs if not any(run is other for other in zipped) for each in run]
        return [*leader, *(Use(segment, tuple(blocks)) for each in rest for segment in _segments(each))]

    def _uses(self, segments: list[Segment]) -> list[Block | Use]:
        self._placed.update(segments)
        return [Use(segment) for segment in segments]

    def _unplaced(self, segments: list[Segment]) -> list[Block | Use]:
        return self._uses([segment for segment in segments if segment not in self._placed])

    def _as_block(self, segments: list[Segment]) -> list[Block]:
        new = tuple(segment for segment in segments if segment not in self._placed)
        self._placed.update(new)
        return [Block(new)] if new else []


def segments_of(module: nn.Module) -> list[Segment]:
    """The module if it is called and has tensors; of a container, what is in it."""
    if has_forward(module):
        return [(module, None)] if _has_state(module) else []
    own: list[Segment] = [(module, name) for name in stored_names(module)]
    return own + [segment for child in module.children() for segment in segments_of(child)]


def stored_names(module: nn.Module) -> list[str]:
    """A module's own tensors that are in its state dict."""
    return [name for name in own_tensors(module) if is_stored(module, name)]


def _has_state(module: nn.Module) -> bool:
    return any(stored_names(inner) for inner in module.modules())


def _is_trunk(member: nn.Module, total: int) -> bool:
    """Whether a member of a list is a list of blocks that is most of it."""
    kinds = Counter(type(child) for child in member.children() if _has_state(child))
    is_list = isinstance(member, nn.Sequential | nn.ModuleList) and max(kinds.values(), default=0) > 1
    return is_list and 2 * weight_of((member, None)) > total


def _segments(item: Block | Use) -> tuple[Segment, ...]:
    return item.segments if isinstance(item, Block) else (item.segment,)


def _weight_of_blocks(run: list[Block | Use]) -> tuple[int, int]:
    blocks = [each for each in run if isinstance(each, Block)]
    return sum(weight_of(segment) for block in blocks for segment in block.segments), len(blocks)
