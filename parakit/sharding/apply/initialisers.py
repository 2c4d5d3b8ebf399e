"""Which initialisers an ordinary build would have run on a module's tensors, in their order."""

from __future__ import annotations

import copy
import dis
import inspect
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from parakit.sharding.plan.units import Path, module_paths
from parakit.tensors.compat.fsdp import WRAPPER_NAMES, own_initialiser

Step = Callable[[], Any]

# Under these names, peft's and torch's wrappers keep the module that they stand in for.
_ORIGINALS = {"base_layer", "original_module", *WRAPPER_NAMES}
_LIBRARIES = {"torch", "transformers", "peft", "builtins"}
_RERUN = {"reset_parameters", "_reset_parameters", "_init_weights"}


@dataclass(frozen=True)
class Recipe:
    """`own` is the layer's constructor, and `later` what the modules around it do afterwards."""

    own: tuple[Step, ...] = ()
    later: tuple[Step, ...] = ()
    # Why `own` may be the wrong one. That does not matter if `later` fills everything.
    doubt: str | None = None
    # Where `later` has an `_init_weights`, which usually fills everything: `later` without it.
    unless_applied: tuple[Step, ...] | None = None
    # For a layer of a transformers model, the same layer in a new one.
    declared: nn.Module | None = None
    is_adapter: bool = False


class Build:
    """A model, as far as its modules tell how it was built.

    A transformers model runs no `_init_weights` on the meta device, and never on a layer that is added
    afterwards. A second model, built from the same config, shows which layers are its own.
    """

    def __init__(self, model: nn.Module, *, compares: bool) -> None:
        self.paths = {path[-1]: path for path in reversed(list(module_paths(model)))}
        self._compares = compares
        self._declared: dict[nn.Module, nn.Module] = {}
        self._doubts: dict[nn.Module, str] = {}
        self._adapters: dict[nn.Module, nn.Module] = {}  # With the layer that holds each.
        self._tied = _tied_in(model)
        if compares:
            self._visit(model, None)

    def recipe(self, owners: tuple[nn.Module, ...]) -> Recipe:
        """For the tensors that exactly these modules hold."""
        recipes = [self._recipe_of(owner) for owner in owners]
        if declared := [(o, r) for o, r in zip(owners, recipes, strict=True) if r.declared is not None]:
            # transformers gives a head the weight of the embedding.
            return next((r for owner, r in declared if isinstance(owner, nn.Embedding)), declared[0][1])
        kinds = list(dict.fromkeys(type(o).__name__ for o, r in zip(owners, recipes, strict=True) if r.own))
        recipe = next((recipe for recipe in recipes if recipe.own), recipes[0])
        if len(kinds) > 1 and self._compares:
            doubt = f"two kinds of layer share it ({kinds[0]} and {kinds[1]}), and either may have made it"
            return replace(recipe, doubt=doubt)
        return recipe

    def _recipe_of(self, owner: nn.Module) -> Recipe:
        own = tuple(filter(None, [own_initialiser(owner)]))
        if owner in self._adapters:
            return _adapter_recipe(self._adapters[owner], own, self.paths[owner])
        path = self.paths[owner]
        kinds: list[Any] = [type(module) for module in path if self._compares]
        if writer := next(filter(_writes_through_data, kinds), None):
            return Recipe(doubt=f"the constructor of {writer.__name__} writes through `.data`")
        # Parents come last, as in Module.apply: they may rescale the weights of their children.
        around = list(reversed(path)) if self._compares else [owner]
        is_declared = owner in self._declared
        later, plain = [], []
        for module in around:
            if module in self._declared and not is_declared:
                continue  # It was initialised before this layer was added.
            if module is not owner and module not in self._declared and (step := own_initialiser(module)):
                later.append(step)
                plain.append(step)
            if method := self._init_weights_for(module):
                later.append(partial(method, module))
        doubt = next((self._doubts[module] for module in around if module in self._doubts), None)
        unless_applied = tuple(plain) if later != plain else None
        if doubt is not None and (is_declared or unless_applied is not None):
            return Recipe(doubt=doubt)  # The doubt is whether `_init_weights` ran.
        return Recipe(own, tuple(later), doubt, unless_applied, self._declared.get(owner))

    def _init_weights_for(self, module: nn.Module) -> Callable[[nn.Module], Any] | None:
        for ancestor in reversed(self.paths[module]):
            if callable(getattr(type(ancestor), "_init_weights", None)):
                is_foreign = self._compares and _is_pretrained(ancestor) and module not in self._declared
                return None if is_foreign else _for_each_module(ancestor)
        return None

    def _visit(self, module: nn.Module, expected: nn.Module | None) -> None:
        """`expected` is what a new model has in this place."""
        if not _is_like(module, expected) and _is_pretrained(module):
            expected = self._rebuilt(module)
        if expected is not None and _is_like(module, expected):
            self._declared[module] = expected
            for name, child in module.named_children():
                self._visit(child, getattr(expected, name, None))
            return
        for name, child in module.named_children():
            if name in _ORIGINALS:
                self._visit(child, expected)
            elif name == "modules_to_save":
                for saved in child.children():
                    self._visit(saved, expected)
            elif hasattr(type(module), "adapter_layer_names"):
                self._adapters.update(dict.fromkeys(child.modules(), module))
            else:
                self._visit(child, None)
                self._doubt_if_moved(child, expected)

    def _doubt_if_moved(self, added: nn.Module, replaced: nn.Module | None) -> None:
        earlier = list(replaced.modules()) if isinstance(replaced, nn.Module) else []
        for module in added.modules():
            if module not in self._declared and any(_is_like(module, other) for other in earlier):
                self._doubts[module] = (
                    f"its {type(module).__name__} may be new, or may be that of the "
                    f"{type(replaced).__name__} that was in its place"
                )

    def _rebuilt(self, model: Any) -> nn.Module | None:
        try:
            with torch.device("meta"):
                fresh = type(model)(copy.deepcopy(model.config))
        except Exception as error:
            kind = type(model).__name__
            self._doubts[model] = f"a {kind} cannot be built from its config alone, to compare with ({error})"
            return None
        tied = _tied_in(fresh)
        for name, param in fresh.named_parameters(remove_duplicate=False):
            path, _, attribute = name.rpartition(".")
            layer = _submodule(model, path) if param in tied else None
            own = dict(layer.named_parameters(recurse=False)) if layer is not None else {}
            if layer is not None and attribute in own and own[attribute] not in self._tied:
                self._doubts[layer] = "its config ties it to another layer, and either may have been replaced"
        return fresh


def _adapter_recipe(layer: Any, own: tuple[Step, ...], path: Path) -> Recipe:
    configs: Any = next(
        (module.peft_config for module in reversed(path) if hasattr(module, "peft_config")), {}
    )
    is_lora = type(layer).__module__.startswith("peft.tuners.lora.") and not getattr(
        layer, "lora_variant", None
    )
    ways = {name: getattr(config, "init_lora_weights", None) for name, config in configs.items()}
    if not (is_lora and ways and all(way in (True, False, "gaussian") for way in ways.values())):
        return Recipe(doubt="it is in an adapter other than plain LoRA with a random or zero start")
    later = tuple(partial(layer.reset_lora_parameters, name, way) for name, way in ways.items())
    return Recipe(own, later, is_adapter=True)


@cache
def _writes_through_data(kind: type) -> bool:
    """Whether a user's constructor, or a method that it calls, does. A meta tensor keeps no trace of it."""
    written = [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in _LIBRARIES]
    methods = [
        (name, inspect.unwrap(f))
        for each in written
        for name, f in vars(each).items()
        if inspect.isfunction(f)
    ]
    waiting, seen = [f.__code__ for name, f in methods if name == "__init__"], set(_RERUN)
    while waiting:
        code = waiting.pop()
        names = [each.argval if each.opcode in dis.hasname else "" for each in dis.get_instructions(code)]
        for first, second in itertools.pairwise(names):
            if (first in ("weight", "bias") and second == "data") or (
                first == "data" and second.endswith("_")
            ):
                return True
        waiting += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        waiting += [f.__code__ for name, f in methods if name in code.co_names and name not in seen]
        seen.update(code.co_names)
    return False


def _for_each_module(holder: Any) -> Callable[[nn.Module], Any]:
    """Most take a module. One that takes none initialises the whole of its holder."""
    bound = holder._init_weights
    if inspect.signature(bound).parameters:
        return bound
    return lambda module: bound() if module is holder else None


def _is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _is_like(module: nn.Module, other: Any) -> bool:
    def shapes(each: nn.Module) -> dict[str, torch.Size]:
        return {name: param.shape for name, param in each.named_parameters(recurse=False)}

    return type(module) is type(other) and shapes(module) == shapes(other)


def _submodule(model: nn.Module, path: str) -> nn.Module | None:
    try:
        return model.get_submodule(path)
    except AttributeError:
        return None


def _tied_in(model: nn.Module) -> set[Tensor]:
    counts = Counter(param for module in model.modules() for param in module.parameters(recurse=False))
    return {param for param, count in counts.items() if count > 1}
