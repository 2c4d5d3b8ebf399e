"""Finds the runs of equal blocks in a model, and takes all but four of each out of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from parakit.planning.dry_run import fold_name
from parakit.sharding.plan.resolved import Resolved
from parakit.sharding.simulate.tracing.journal import Owner
from parakit.tensors.nested import tensors_in

_PLAIN = (bool, int, float, str, type(None))


class UnfoldableError(Exception):
    """What was taken for a repeat is none, so the whole step has to run."""


class Run(NamedTuple):
    """Equal blocks in a row. The first and the last run, and between them the two `samples`."""

    samples: tuple[str, str]
    skipped: tuple[str, ...]


def block_lists(module: nn.Module, name: str = "") -> Iterator[list[str]]:
    """The names of the members of each outermost list of modules."""
    children = {f"{name}.{key}".removeprefix("."): child for key, child in module.named_children()}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
    if is_list and len({type(child) for child in children.values()}) < len(children):
        yield list(children)
    else:
        for inner, child in children.items():
            yield from block_lists(child, inner)


def owners_in(model: nn.Module) -> dict[nn.Module, Owner]:
    owners = {module: Owner(fold_name(name)) for name, module in model.named_modules()}
    for block in itertools.chain.from_iterable(block_lists(model)):
        for name, module in model.get_submodule(block).named_modules(prefix=block):
            owners[module] = Owner(fold_name(f"{name}.")[:-1] if name == block else fold_name(name), block)
    return owners


def find_runs(resolved: Resolved) -> list[Run]:
    stages = {block: index for index, stage in enumerate(resolved.rules.stages) for block in stage.blocks}
    runs = []
    for blocks in block_lists(resolved.model):
        looks = [(stages.get(block), _look(resolved, block, index)) for index, block in enumerate(blocks)]
        start = 0
        for end in range(1, len(blocks) + 1):
            if end == len(blocks) or not _are_alike(looks[start], looks[end]):
                if end - start > 4:
                    runs.append(
                        Run((blocks[start + 1], blocks[start + 2]), tuple(blocks[start + 3 : end - 1]))
                    )
                start = end
    return runs


def _look(resolved: Resolved, block: str, index: int) -> tuple[list[Any], list[tuple[int, int]]]:
    """A block's modules, rules and settings. Then its whole numbers, as they are and less its index."""
    facts: list[Any] = []
    numbers = []
    for name, module in resolved.model.get_submodule(block).named_modules():
        rule = resolved.layers[module]
        facts.append((name, type(module), replace(rule, name="", tensors=(), feeds=None)))
        for tensor in rule.tensors:
            owners = [(owner.removeprefix(block), attribute) for owner, attribute in tensor.owners]
            facts.append((owners, tensor.spec, tensor.split))
        facts.append([param.requires_grad for param in module.parameters(recurse=False)])
        for key, value in vars(module).items():
            if type(value) is int:
                numbers.append((value, value - index))
            elif isinstance(value, _PLAIN):
                facts.append((key, value))
    return facts, numbers


def _are_alike(first: Any, second: Any) -> bool:
    (stage, (facts, numbers)), (other_stage, (other_facts, other_numbers)) = first, second
    if (stage, facts, len(numbers)) != (other_stage, other_facts, len(other_numbers)):
        return False
    return all(a[0] == b[0] or a[1] == b[1] for a, b in zip(numbers, other_numbers, strict=True))


def skip_blocks(model: nn.Module, runs: list[Run]) -> None:
    """The blocks keep their places, since a model may look up settings by a block's index."""
    for run in runs:
        sample, latest = model.get_submodule(run.samples[1]), _LatestCall()
        sample.register_forward_hook(latest.note, with_kwargs=True)
        for name in run.skipped:
            model.set_submodule(name, SkippedBlock(model.get_submodule(name), latest))


class _LatestCall:
    """How a sample was called and what it returned, without the tensors."""

    arguments: Any = None
    rest: tuple[Any, ...] | None = None  # What follows the first entry, if it returned a tuple.
    passes_on = False

    def note(self, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.arguments = _outline((*args, *kwargs.values()))
        first, self.rest = (output[0], output[1:]) if type(output) is tuple else (output, None)
        given = next(iter(tensors_in((args, kwargs))), None)
        self.passes_on = isinstance(first, Tensor) and _outline([first]) == _outline([given])
        if tensors_in(self.rest):
            self.rest, self.passes_on = None, False


class SkippedBlock(nn.Module):
    """Passes its input on, if it is called as the sample before it was."""

    def __init__(self, block: nn.Module, latest: _LatestCall) -> None:
        super().__init__()
        vars(self).update({key: value for key, value in vars(block).items() if isinstance(value, _PLAIN)})
        self._latest = latest

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        latest = self._latest
        if not latest.passes_on or _outline((*args, *kwargs.values())) != latest.arguments:
            raise UnfoldableError
        first = tensors_in((args, kwargs))[0]
        return first if latest.rest is None else (first, *latest.rest)


def _outline(values: Any) -> list[Any]:
    """Leaves out dtypes, which FSDP changes on the way in."""
    outline: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            outline.append(value.shape)
        elif isinstance(value, list | tuple):
            outline.append(_outline(value))
        else:
            outline.append(value if isinstance(value, _PLAIN) else type(value))
    return outline
