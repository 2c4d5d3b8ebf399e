"""Writes docs/api.md from the docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import parakit as pk

PAGE = Path(__file__).resolve().parent.parent / "docs" / "api.md"
TOPICS = {
    "geometry": "Geometry",
    "planning": "Plans",
    "tensors": "Live tensors",
    "sharding": "Models",
    "checkpoint": "Checkpoints",
    "cluster": "Ranks from a notebook",
    "integrations": "Other libraries",
    "views": "Pictures",
    "errors": "Errors",
}
# These know of transformers' models, but serve all.
ROOMS = {
    "auto_plan": "sharding",
    "convert": "checkpoint",
    "load": "checkpoint",
    "plan_load": "planning",
    "search_plans": "sharding",
}

# Users get these from a call, so how they are constructed is no promise.
RESULTS = {
    "CheckReport",
    "Checkpoint",
    "Diff",
    "DryRun",
    "ExpertLoad",
    "LoadPlan",
    "SavePlan",
    "SearchExplorer",
    "SearchResult",
    "SimulatedRun",
}


def members(owner: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties that a class defines, itself or in a base of ours."""
    ours = [each for each in reversed(owner.__mro__) if each.__module__.startswith("parakit.")]
    for name, member in {name: member for each in ours for name, member in vars(each).items()}.items():
        if name.startswith("_"):
            continue
        if isinstance(member, property | cached_property):
            yield name, member
        elif inspect.isroutine(member):
            yield name, getattr(owner, name)


def call_of(name: str, value: Any) -> str:
    if isinstance(value, property | cached_property) or (
        inspect.isclass(value) and issubclass(value, Exception)
    ):
        return name
    signature = inspect.signature(value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return name + re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", text).replace("<factory>", "{}")


def one_line(member: Any) -> str:
    return " ".join((inspect.getdoc(member) or "").split())


def entry(name: str) -> str:
    value = getattr(pk, name)
    text = re.sub(
        r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", inspect.getdoc(value) or "", flags=re.MULTILINE
    )
    call = f"pk.{name}" if name in RESULTS else call_of(f"pk.{name}", value)
    parts = [f"### {name}", f"```python\n{call}\n```", text]
    if inspect.isclass(value):
        parts.append(
            "\n".join(
                f"- `{call_of(f'.{member_name}', member)}`: {one_line(member)}"
                for member_name, member in members(value)
            )
        )
    return "\n\n".join(filter(None, parts))


def room_of(name: str) -> str:
    return ROOMS.get(name) or getattr(pk, name).__module__.split(".")[1]


def page() -> str:
    parts = [
        "# API reference",
        "What this page names is public, as an attribute of `parakit`, imported here as `pk`. Its submodules "
        "are not, nor is the constructor of a class that is shown without one. "
        "`make record` writes this page from the docstrings, and `make test` runs their examples.",
    ]
    for room, topic in TOPICS.items():
        names = [name for name in pk.__all__ if room_of(name) == room]
        parts += [f"## {topic}", *map(entry, names)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
