"""Runs architectures on one pair of ranks, which is replaced only after a crash."""

import tempfile

import parakit as pk
from tests.zoo import trial


def run_type(cluster, name, meshes=tuple(trial.MESHES)):
    """A result for each mesh, or the reason why transformers alone cannot run the tiny model."""
    with tempfile.TemporaryDirectory() as folder:
        if unbuilt := next(filter(None, cluster.run(trial.prepare, name, folder)), None):
            return {"name": name, "unbuilt": unbuilt}
        return {"name": name, **{mesh: _attempt(cluster, folder, mesh) for mesh in meshes}}


def _attempt(cluster, folder, mesh):
    try:
        return cluster.run(trial.attempt, folder, mesh)[0]
    except pk.ParakitError as error:
        try:
            cluster.run(int)
        except pk.ParakitError:
            cluster.restart()
        return {"verdict": "crash", "why": str(error)[-3000:]}


def verdict(result):
    """The worst of a type's verdicts. One that declares a plan for tp and is not split has not passed."""
    if "unbuilt" in result:
        return "unbuilt"
    found = {mesh: result[mesh]["verdict"] for mesh in trial.MESHES if mesh in result}
    verdicts = {"pass", *(word for mesh, word in found.items() if mesh in trial.BASIC or word != "refused")}
    if found.get("tp") == "pass" and result["tp"]["declares"] and not result["tp"]["split"]:
        verdicts.add("not split")
    return next(word for word in ("wrong", "crash", "not split", "refused", "pass") if word in verdicts)
