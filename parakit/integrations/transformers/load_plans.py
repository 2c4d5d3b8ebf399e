"""The public `plan_load`: the planner's, with a Hugging Face folder presented as `load` would present it.

It imports transformers only if such a folder does not fit the target as it is stored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from importlib.util import find_spec
from typing import Any, TypeVar, cast

from parakit.planning import load_plan
from parakit.planning.load_plan import LoadPlan

Planner = TypeVar("Planner", bound=Callable[..., LoadPlan])


def _converting(planner: Planner) -> Planner:
    @wraps(planner)
    def plan_load(source: Any, target: Any, **options: Any) -> LoadPlan:
        plan = planner(source, target, **options)
        is_folder = getattr(source, "format", None) == "huggingface" and isinstance(target, Mapping)
        if not (is_folder and plan.problems and all(map(find_spec, ("torch", "transformers")))):
            return plan
        from parakit.integrations.transformers.recognising import as_seen_by

        seen = as_seen_by(source, plan.target, cast=options.get("cast", False))
        converted = planner(*seen, **options) if seen else plan
        return min(plan, converted, key=lambda each: len(each.problems))

    return cast(Planner, plan_load)


plan_load = _converting(load_plan.plan_load)
