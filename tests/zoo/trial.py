"""Takes one architecture through from_pretrained, check and save_pretrained, on two ranks."""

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
    """Saves the tiny model with transformers. Returns why that cannot be done, or None."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    try:
        model, batch = models.build(name)
        model.save_pretrained(Path(folder, "source"))
        if dist.get_rank() == 0:
            torch.save((type(model), batch), Path(folder, "batch.pt"))
        dist.barrier()
        type(model).from_pretrained(Path(folder, "source"))(**batch)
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


def _steps(folder, mesh, exported, result):
    source = folder / "source"
    model_class, batch = torch.load(folder / "batch.pt", weights_only=False)
    plain = model_class.from_pretrained(source)

    result["step"] = "from_pretrained"
    model = pk.from_pretrained(source, mesh, dtype=torch.float32)
    _require_equal(pk.full_parameters(model), dict(plain.named_parameters()))
    if "tp" in mesh.axes:
        result.update(_how_split(plain, model))
    with torch.no_grad():  # This covers the buffers.
        logits, expected = (_logits(one, batch) for one in (model, plain))
    _require(torch.allclose(logits, expected, rtol=1e-3, atol=1e-4 * expected.abs().max()), "other logits")

    result["step"] = "check"
    plan = pk.auto_plan(plain, mesh)
    with recorded_gathers() as gathers:
        report = pk.check(plain.train(), plan, batch)
    result["notes"] = [*plan.notes, *report.notes]
    result["gathers"] = sorted({f"{one.operation} {Path(one.filename).name}:{one.line}" for one in gathers})
    _require(report.ok, report)

    result["step"] = "save_pretrained"
    pk.save_pretrained(exported, model, fsync=False)
    again = exported.with_name("again")
    model_class.from_pretrained(source).save_pretrained(again)
    dist.barrier()
    _require_equal(*(_stored(one) for one in (exported, again)))
    configs = [json.loads((one / "config.json").read_text()) for one in (exported, again)]
    _require(configs[0] == configs[1], "another config")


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
