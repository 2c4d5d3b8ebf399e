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

# Every architecture should pass under these. Under the others it may be refused.
BASIC = ("fsdp", "tp")
MESHES = {
    "fsdp": pk.Mesh(dp=2),
    "tp": pk.Mesh(tp=2),
    "sequence": pk.Mesh(tp=2),
    "cp": pk.Mesh(cp=2),
    "pp": pk.Mesh(pp=2),
    "ep": pk.Mesh(ep=2),
}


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
        torch.save((name, batch, _results(plain, batch)), Path(folder, "expected.pt"))
    except Exception as error:
        return summary(error)
    return None


def attempt(folder, mesh_name):
    """The verdict, with the step that it is about."""
    plain = _expected(Path(folder))[0]
    result = {"verdict": "pass", "declares": _declares(plain, mesh_name)}
    if mesh_name == "ep" and not (result["declares"] or any("expert" in n for n in plain.state_dict())):
        return {**result, "verdict": "idle"}
    try:
        _steps(Path(folder), mesh_name, result)
    except Wrong as error:
        return {**result, "verdict": "wrong", "why": summary(error)}
    except pk.ParakitError as error:
        return {**result, "verdict": "refused", "why": summary(error)}
    return result


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"


@functools.lru_cache(1)
def _expected(folder):
    name, batch, results = torch.load(folder / "expected.pt", weights_only=False)
    return models.auto_class_of(name).from_pretrained(folder / "source").train(), batch, results


def _steps(folder, mesh_name, result):
    source, again, exported = folder / "source", folder / "again", folder / mesh_name
    plain, batch, expected = _expected(folder)
    options = {"sequence": "tp"} if mesh_name == "sequence" else {}
    plan_of = functools.partial(pk.auto_plan, mesh=MESHES[mesh_name], **options)

    result["step"] = "from_pretrained"
    model = pk.from_pretrained(source, plan_of, dtype=torch.float32)
    _require_equal(pk.full_parameters(model), dict(plain.named_parameters()))
    if mesh_name == "tp":
        result.update(_how_split(model))
    elif mesh_name == "ep":
        result["split"] = any(isinstance(style, pk.Expertwise) for style in plan_of(plain).styles.values())
    _require_the_same_results(model, batch, expected, mesh_name)  # This covers the buffers.

    result["step"] = "check"
    plan = plan_of(plain)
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
def _results(model, batch):
    torch.manual_seed(0)
    output = model(**batch)
    return output.logits.clone(), output.loss


@torch.no_grad()
def _require_the_same_results(model, batch, expected, mesh_name):
    logits, loss = expected
    torch.manual_seed(0)
    if mesh_name == "pp":  # Only its last stage has logits.
        _require(torch.allclose(pk.forward_backward(model, batch), loss, rtol=1e-4), "another loss")
    else:
        found = _results(model, batch)[0]
        _require(torch.allclose(found, logits, rtol=1e-3, atol=1e-4 * logits.abs().max()), "other logits")


def _declares(plain, mesh_name):
    """Whether transformers has a plan for this kind of parallelism."""
    if mesh_name == "tp":
        return any(key not in ("lm_head", "embed_out") for key in plain.tp_plan or ())
    return bool(getattr(plain.config.get_text_config(), f"base_model_{mesh_name}_plan", None))


def _how_split(model):
    """The part of the linear layers' weights that is split."""
    weights = [
        m.weight for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | transformers.Conv1D)
    ]
    split = [w for w in weights if isinstance(w, DTensor) and w.to_local().numel() < w.numel()]
    head = model.get_output_embeddings()
    inner = [weight for weight in split if weight is not getattr(head, "weight", None)]
    part = sum(weight.numel() for weight in split) / max(1, sum(weight.numel() for weight in weights))
    return {"split": bool(inner), "part": round(part, 2)}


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
