"""Every private name of transformers that the weights need, and the differences between its releases."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.dynamic_module_utils import custom_object_save
from transformers.models.auto import modeling_auto


@dataclass
class Conversion:
    """One use of a converter. `sources` has the stored names that it takes, with the pattern of each."""

    converter: Any
    first_target: str
    sources: dict[str, str] = field(default_factory=dict)

    def run(self, model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.first_target, name, pattern, tensors[name])
        results = converter.convert(self.first_target, model=model, config=model.config)
        results = results[0] if isinstance(results, tuple) else results  # 5.0 adds its errors.
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


@dataclass
class Routing:
    """Where stored tensors go. `renamed` has the stored name by the model's, and `unplaced` the reverse."""

    renamed: dict[str, str]
    conversions: list[Conversion]
    unplaced: dict[str, str]
    rules_used: list[Any]


def route(model: PreTrainedModel, stored: Iterable[str], wanted: dict[str, Tensor]) -> Routing:
    """Applies the model's conversion mapping to stored names."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    rename, prefix = core_model_loading.rename_source_key, model.base_model_prefix
    renamed: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    unplaced: dict[str, str] = {}
    for name in sorted(stored, key=core_model_loading.dot_natural_key):
        target, pattern = rename(name, renamings, converters, prefix, wanted)
        if target not in wanted and name in wanted:
            target, pattern = name, None
        if target not in wanted or target in renamed or (pattern is None and target in conversions):
            unplaced[name] = target
        elif pattern is None:
            renamed[target] = name
        else:
            conversions.setdefault(target, Conversion(by_pattern[pattern], target)).sources[name] = pattern
    # Early releases do not track which rules matched, and undo all of them when they save.
    used = [rule for rule in rules if not hasattr(rule, "was_used") or rule.was_used()]
    return Routing(renamed, list(conversions.values()), unplaced, used)


def remember_rules(model: Any, rules: list[Any]) -> None:
    """A save undoes the rules that the load has used."""
    model._weight_conversions = rules


def as_stored(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names, and in the shapes, that `save_pretrained` gives them."""
    return core_model_loading.revert_weight_conversion(model, dict(tensors))


def worth_reporting(
    model: PreTrainedModel, missing: Collection[str], unexpected: Collection[str]
) -> tuple[set[str], set[str]]:
    """The missing and the unexpected names, without those that the model says to ignore."""
    adjust: Any = model._adjust_missing_and_unexpected_keys
    if "missing_keys" in inspect.signature(adjust).parameters:  # As in 5.0.
        return adjust(set(missing), set(unexpected))
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    adjust(report)
    return report.missing_keys, report.unexpected_keys


def never_saved(model: PreTrainedModel) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def kept_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """The tensors that `from_pretrained` makes float32 when it is asked for this dtype."""
    globs: Any = (
        model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else model.dtype_plan
    )  # 5.0
    patterns = [glob.replace("*", ".*") for glob in globs or ()]
    return [
        name
        for name, value in (model.state_dict().items() if patterns else ())
        if any(re.search(pattern, name) for pattern in patterns) and value.is_floating_point()
    ]


def declared_ties(model: PreTrainedModel) -> dict[str, str]:
    """Each name that the config ties to another, and that other."""
    return model.get_expanded_tied_weights_keys(all_submodels=True)


def forget_tie(model: PreTrainedModel, name: str) -> None:
    model.all_tied_weights_keys.pop(name, None)


def build_on_meta(model_class: Any, config: Any, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    """A model of a class, or of the one that an Auto class picks."""
    build = model_class._from_config if issubclass(model_class, PreTrainedModel) else model_class.from_config
    with torch.device("meta"):
        return build(copy.deepcopy(config), dtype=dtype, **options)


def initialise(model: PreTrainedModel, names: Collection[str]) -> None:
    """Runs the initialisers of the modules that hold these tensors, directly or not."""
    holders = {name.rsplit(".", depth)[0] for name in names for depth in range(1, name.count(".") + 1)}
    for path, module in model.named_modules():
        module._is_hf_initialized = bool(path) and path not in holders
    model.initialize_weights()


def classes_for(config: Any) -> list[type[PreTrainedModel]]:
    """The classes that the Auto classes know for a config, the language models first."""
    tables = [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_\w*MAPPING", name)]
    found: list[Any] = []
    for name in sorted(tables, key=lambda name: ("_LM_" not in name, "SEQUENCE" not in name)):
        classes = getattr(modeling_auto, name).get(type(config), ())
        found += classes if isinstance(classes, tuple | list) else [classes]
    return list(dict.fromkeys(found))


def save_own_code(model: PreTrainedModel, folder: str, config: Any) -> None:
    """Copies the source of a user's own model, if it is registered for an Auto class."""
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
