"""Takes one architecture through from_pretrained, check and save_pretrained, on two ranks."""

import functools
import gc
import json
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import parakit as pk
from parakit.sharding.parallel.activations.gathers import recorded_gathers
from tests.zoo import models

MESHES = {"fsdp": pk.Mesh(dp=2), "tp": pk.Mesh(tp=2)}


class Wrong(Exception):
    """parakit gave a result, and it is not transformers'."""


def prepare(name, folder):
    """Rank 0 notes what transformers alone makes of the tiny model. Returns why it cannot, or None."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    gc.collect()
    gc.freeze()  # Or every collection walks all of transformers' modules.
    if dist.get_rank() != 0:
        return None
    try:
        model, batch = models.build(name)
        model.save_pretrained(Path(folder, "source"))
        plain = models.auto_class_of(name).from_pretrained(Path(folder, "source"))
        plain.save_pretrained(Path(folder, "again"))
        torch.save((name, batch, _logits(plain, batch)), Path(folder, "expected.pt"))
    except Exception as error:
        return summary(error)
    return None


def attempt(folder, mesh_name):
    """The verdict, with the step that it is about."""
    result = {"verdict": "pass"}
    try:
        _steps(Path(folder), MESHES[mesh_name], Path(folder, mesh_name), result)
    except Wrong as error:
        return {**result, "verdict": "wrong", "why": summary(error)}
    except pk.ParakitError as error:
        return {**result, "verdict": "refused", "why": summary(error)}
    return result


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"


@functools.lru_cache(1)
def _expected(folder):
    name, batch, logits = torch.load(folder / "expected.pt", weights_only=False)
    return models.auto_class_of(name).from_pretrained(folder / "source").train(), batch, logits


def _steps(folder, mesh, exported, result):
    source, again = folder / "source", folder / "again"
    plain, batch, expected = _expected(folder)

    result["step"] = "from_pretrained"
    model = pk.from_pretrained(source, mesh, dtype=torch.float32)
    _require_equal(pk.full_parameters(model), dict(plain.named_parameters()))
    if "tp" in mesh.axes:
        result.update(_how_split(plain, model))
    logits = _logits(model, batch)  # This covers the buffers.
    _require(torch.allclose(logits, expected, rtol=1e-3, atol=1e-4 * expected.abs().max()), "other logits")

    result["step"] = "check"
    plan = pk.auto_plan(plain, mesh)
    with recorded_gathers() as gathers:
        report = pk.check(plain, plan, batch)
    result["notes"] = [*plan.notes, *report.notes]
    result["gathers"] = sorted({f"{one.operation} {Path(one.filename).name}:{one.line}" for one in gathers})
    _require(report.ok, report)

    result["step"] = "save_pretrained"
    pk.save_pretrained(exported, model, fsync=False)
    _require_equal(*(_stored(one) for one in (exported, again)))
    configs = [json.loads((one / "config.json").read_text()) for one in (exported, again)]
    unequal = [key for key in {*configs[0], *configs[1]} if configs[0].get(key) != configs[1].get(key)]
    _require(not unequal, f"another config: {[(key, *(one.get(key) for one in configs)) for key in unequal]}")


@torch.no_grad()
def _logits(model, batch):
    torch.manual_seed(0)
    return model(**batch).logits.clone()


def _how_split(plain, model):
    """The part of the linear layers' weights that is split, and whether transformers declares a plan."""
    weights = [
        m.weight for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | transformers.Conv1D)
    ]
    split = [w for w in weights if isinstance(w, DTensor) and w.to_local().numel() < w.numel()]
    head = model.get_output_embeddings()
    inner = [weight for weight in split if weight is not getattr(head, "weight", None)]
    part = sum(weight.numel() for weight in split) / max(1, sum(weight.numel() for weight in weights))
    declares = any(key not in ("lm_head", "embed_out") for key in plain.tp_plan or ())
    return {"declares": declares, "split": bool(inner), "part": round(part, 2)}


def _stored(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def _require_equal(found, expected):
    _require(found.keys() == expected.keys(), f"other names: {sorted(found.keys() ^ expected.keys())[:4]}")
    unequal = [
        name for name, t in expected.items() if t.dtype != found[name].dtype or not t.equal(found[name])
    ]
    _require(not unequal, f"other values: {unequal[:4]}")


def _require(holds, what):
    verdicts = [None] * dist.get_world_size()
    dist.all_gather_object(verdicts, None if holds else str(what))
    if any(verdicts):
        raise Wrong(next(filter(None, verdicts)))
