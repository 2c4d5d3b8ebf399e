"""Groups a model's parameters into the units that FSDP gathers together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.text import format_count

ModuleRule = type[nn.Module] | Collection[type[nn.Module]] | int | Callable[[nn.Module], bool] | None
Path = tuple[nn.Module, ...]


@dataclass(eq=False, repr=False)
class Unit:
    """A unit's name in the model, and the parameters and buffers that belong to it and to no other."""

    name: str
    params: list[nn.Parameter] = field(default_factory=list)
    buffers: list[Tensor] = field(default_factory=list)

    def __repr__(self) -> str:
        params, buffers = (
            format_count(len(self.params), "parameter"),
            format_count(len(self.buffers), "buffer"),
        )
        return f"<Unit {self.name!r}: {params}, {buffers}>"


def find_units(
    model: nn.Module,
    units: ModuleRule = None,
    *,
    ignored_modules: Iterable[nn.Module] = (),
    ignored_params: Iterable[nn.Parameter] = (),
) -> dict[nn.Module, Unit]:
    """Maps each unit to its own parameters and buffers, in `modules()` order with the root first.

    `units` is a class or a set of classes; a predicate on modules; or a size, which makes a unit of each
    module that holds at least that many parameter elements outside the units within it. A tensor that
    several units share belongs to their lowest common ancestor. Each value has the unit's `name` in the
    model, its `params` and its `buffers`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    >>> model[1].weight = model[0].weight
    >>> for unit in pk.find_units(model, {torch.nn.Linear}).values():
    ...     print(unit)
    <Unit '': 1 parameter, 0 buffers>
    <Unit '0': 1 parameter, 0 buffers>
    <Unit '1': 1 parameter, 0 buffers>
    """
    if not isinstance(model, nn.Module):
        raise ShardingError(f"find_units needs a torch.nn.Module, not a {type(model).__name__}.")
    skipped, inside = set[nn.Module](), set(model.modules())
    for module in ignored_modules:
        if not isinstance(module, nn.Module) or module not in inside:
            what = repr(module) if isinstance(module, str) else f"a {type(module).__name__}"
            raise ShardingError(f"ignored_modules takes modules of the model, and {what} is not one.")
        skipped.update(module.modules())
    ignored: set[Tensor] = set(ignored_params)
    if not all(isinstance(param, Tensor) for param in ignored):
        raise ShardingError("ignored_params takes the parameters themselves, as from module.parameters().")
    ignored.update(tensor for module in skipped for tensor in own_tensors(module).values())

    chosen = select_modules(model, units, "units", skipped, ignored) | {model}
    found = {module: Unit(name) for name, module in model.named_modules() if module in chosen}
    users: dict[Tensor, list[Path]] = defaultdict(list)
    for path in module_paths(model):
        for tensor in own_tensors(path[-1]).values():
            if tensor not in ignored:
                users[tensor].append(path)
    for tensor, paths in users.items():
        unit = found[next(module for module in reversed(common_ancestors(paths)) if module in chosen)]
        if isinstance(tensor, nn.Parameter):
            unit.params.append(tensor)
        else:
            unit.buffers.append(tensor)
    return found


def check_rule(rule: Any, option: str) -> ModuleRule:
    """A rule for choosing modules, with any classes as a tuple."""
    if rule is None or (isinstance(rule, int) and not isinstance(rule, bool) and rule > 0):
        return rule
    if callable(rule) and not isinstance(rule, type | nn.Module):
        return rule
    classes = tuple(rule) if isinstance(rule, set | frozenset | list | tuple) else (rule,)
    for kind in classes:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            what = f"an instance of {type(kind).__name__}" if isinstance(kind, nn.Module) else repr(kind)
            raise ShardingError(
                f"`{option}` takes module classes, as in {{Block}}; a positive number of parameter elements; "
                f"or a function from a module to a bool. It got {what}."
            )
    return tuple(sorted(classes, key=lambda kind: kind.__name__))


def select_modules(
    model: nn.Module,
    rule: ModuleRule,
    option: str,
    skipped: Collection[nn.Module] = (),
    ignored: Collection[Tensor] = (),
) -> set[nn.Module]:
    """The modules that a rule chooses. Containers that are never called are never chosen."""
    rule = check_rule(rule, option)
    # nn.MultiheadAttention reads the parameters of its out_proj without calling it.
    skipped = {*skipped, *(m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention))}
    callable_modules = {module for module in model.modules() if module not in skipped and has_forward(module)}
    if isinstance(rule, int):
        chosen: set[nn.Module] = set()
        _select_by_size(model, rule, callable_modules, ignored, chosen)
        return chosen
    if isinstance(rule, tuple):
        return {module for module in callable_modules if isinstance(module, rule)}
    return {m for m in model.modules() if m in callable_modules and rule(m)} if callable(rule) else set()


def _select_by_size(
    module: nn.Module, size: int, allowed: set[nn.Module], ignored: Collection[Tensor], chosen: set[nn.Module]
) -> set[Tensor]:
    """Adds to `chosen`, and returns the parameters that are left for the modules above."""
    left: set[Tensor] = {param for param in module.parameters(recurse=False) if param not in ignored}
    for child in module.children():
        left |= _select_by_size(child, size, allowed, ignored, chosen)
    if module in allowed and sum(param.numel() for param in left) >= size:
        chosen.add(module)
        return set()
    return left


def has_forward(module: nn.Module) -> bool:
    """False for containers such as ModuleList, whose hooks never run."""
    return type(module).forward is not nn.Module.forward


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A module's own parameters and buffers, under each of their names."""
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    }


def module_paths(module: nn.Module, above: Path = ()) -> Iterator[Path]:
    """Each way from the root to a module, in `modules()` order. A shared module has several."""
    path = (*above, module)
    yield path
    for child in module.children():
        if child not in path:
            yield from module_paths(child, path)


def common_ancestors(paths: list[Path]) -> Path:
    """The modules that lie on all of these paths, from the root down."""
    return tuple(module for module in paths[0] if all(module in path for path in paths))
