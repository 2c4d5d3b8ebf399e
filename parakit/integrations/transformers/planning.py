"""`auto_plan`: a plan for any model, from transformers' declarations where it has them."""

from __future__ import annotations

import re
from dataclasses import fields
from typing import Any

from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.auto.layers import Group, is_fused, parents, splittable_layers
from parakit.sharding.auto.planner import plan_for
from parakit.sharding.auto.roles import assign_roles
from parakit.sharding.plan.applied import plan_of
from parakit.sharding.plan.layers import is_linear
from parakit.sharding.plan.patterns import modules_by_name
from parakit.sharding.plan.styles import Colwise, Rowwise
from parakit.sharding.sharding_plan import ShardingPlan


def auto_plan(
    model: nn.Module,
    mesh: Mesh,
    *,
    dp: str | None = None,
    rep: str | None = None,
    tp: str | None = None,
    cp: str | None = None,
    pp: str | None = None,
    ep: str | None = None,
    **options: Any,
) -> ShardingPlan:
    """An ordinary ShardingPlan for a model on a mesh. It needs no process, and the model may be on meta.

    The axis named "dp" gets FSDP, with each repeated block as a unit; "rep" holds whole copies; "tp" splits
    attention, MLPs and the vocabulary; "cp" splits the sequence; "pp" holds a pipeline's stages; "ep" spreads
    the experts. FSDP splits parameters along "cp" and "ep" too. The keywords give those roles to axes with
    other names. Layers and experts are split as a transformers model declares, and otherwise as their sizes
    and names suggest. The plan's `notes` say what was left whole, and why.

    `options` are those of ShardingPlan, and win over what is found: `sequence="tp"` asks for sequence
    parallelism, and `pipeline=pk.Pipeline("pp", ...)` chooses a schedule. `styles` adds to the found ones.
    For a model that is already sharded on this mesh, it returns the plan that was applied.

    >>> mlp = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
    >>> plan = pk.auto_plan(mlp, pk.Mesh(data=2, tp=2), dp="data")
    >>> dict(plan.styles), plan.fully_shard
    ({'0': Colwise('tp'), '2': Rowwise('tp')}, 'data')
    """
    if not isinstance(model, nn.Module):
        raise ShardingError(f"auto_plan takes a torch.nn.Module and a mesh, not a {type(model).__name__}.")
    known = [field.name for field in fields(ShardingPlan)[1:]]
    if unknown := [option for option in options if option not in known]:
        raise ShardingError(
            f"auto_plan has no option {unknown[0]!r}. It takes the roles dp, rep, tp, cp, pp and ep, and "
            f"the options {', '.join(known)}."
        )
    if (applied := plan_of(model)) is not None and applied.mesh == mesh and not options:
        return applied
    roles = assign_roles(mesh, {"dp": dp, "rep": rep, "tp": tp, "cp": cp, "pp": pp, "ep": ep}, options)
    declared = _declared_groups(model, roles["tp"]) if roles["tp"] else []
    return plan_for(model, mesh, roles, declared, _declared_experts(model), options)


def _declared_experts(model: nn.Module) -> set[str]:
    """The modules whose parameters `ep_plan`s name."""
    modules = modules_by_name(model)
    declaring: dict[str, Any] = {name: m for name, m in modules.items() if hasattr(type(m), "ep_plan")}
    holders = {
        owner: {
            key.rpartition(".")[0] for key, word in (module.ep_plan or {}).items() if word == "grouped_gemm"
        }
        for owner, module in declaring.items()
    }
    return {
        name
        for name in modules
        for owner in parents(name)
        if owner in holders and _as_declared(name, owner) in holders[owner]
    }


def _as_declared(name: str, owner: str) -> str:
    """A module's name as the plans of a model around it write it."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name.removeprefix(f"{owner}.") if owner else name)


def _declared_groups(model: nn.Module, axis: str) -> list[Group]:
    """The linear layers that `tp_plan`s name, by the module that holds them."""
    modules = modules_by_name(model)
    layers = {name: layer for name, layer in splittable_layers(modules).items() if is_linear(layer)}
    # Asking the class passes over wrappers, such as peft's, that hand on their model's attributes.
    declaring: dict[str, Any] = {name: m for name, m in modules.items() if hasattr(type(m), "tp_plan")}
    plans: dict[str, dict[str, str]] = {name: module.tp_plan or {} for name, module in declaring.items()}
    holders: dict[str, dict[str, str]] = {}
    for name in layers:
        for owner in (parent for parent in parents(name) if parent in plans):
            word = plans[owner].get(_as_declared(name, owner), "")
            if "colwise" in word or "rowwise" in word:
                holders.setdefault(next(parents(name)), {})[name] = word
    return [_as_group(words, layers, axis) for words in holders.values()]


def _as_group(words: dict[str, str], layers: dict[str, nn.Module], axis: str) -> Group:
    rows = [name for name, word in words.items() if "rowwise" in word]
    columns = [name for name in words if name not in rows]
    # transformers gathers a fused layer's output because it cannot cut a share. We can.
    fused = len(columns) == len(rows) == 1 and is_fused(layers[columns[0]], layers[rows[0]])
    return {
        name: Rowwise(axis) if name in rows else Colwise(axis, gather="gather" in word and not fused)
        for name, word in words.items()
    }
