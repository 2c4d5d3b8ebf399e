"""The work whose round trips are counted, for the tests and the benchmark alike."""

import torch

import parakit as pk


def small_model(count=100):
    """6.5 MB."""
    return {f"t{index}": torch.arange(16384.0).view(128, 128) + index for index in range(count)}


def fill_store(store, folder):
    pk.save(folder / "whole", small_model(), fsync=False)
    for ranks in (8, 64):
        pk.convert(
            folder / "whole", folder / str(ranks), layout=pk.Layout(pk.Mesh(dp=ranks), "dp"), fsync=False
        )
        store.put_folder(folder / str(ranks), f"from{ranks}")
    pk.save(folder / "step", small_model(1), fsync=False)
    for step in range(200):
        for run in ("run", "pruned"):
            store.put_folder(folder / "step", f"{run}/step-{step:08d}")


COMPARED = [
    "load saved by 64 ranks",
    "verify from 8 ranks",
    "convert from 8 ranks to one file",
    "manager's load among 200 steps",
]
"""The benchmark also times these on the release."""


def cases(pk):
    """By name: a call of this package, and the most round trips in series that it may take."""
    out = "s3://bucket/out"
    eight, run = "s3://bucket/from8", "s3://bucket/run"
    columns = pk.Layout(pk.Mesh(dp=8), None, "dp")
    return {
        "load saved by 64 ranks": (lambda: pk.load("s3://bucket/from64", small_model()), 20),
        "verify from 8 ranks": (lambda: pk.open_checkpoint(eight).verify(), 30),
        "convert from 8 ranks to 8": (lambda: pk.convert(eight, f"{out}/columns", layout=columns), 30),
        "convert from 8 ranks to one file": (lambda: pk.convert(eight, f"{out}/one.safetensors"), 30),
        "diff from 8 ranks": (lambda: pk.diff(eight, "s3://bucket/from64"), 30),
        "manager's load among 200 steps": (lambda: pk.CheckpointManager(run).load(small_model(1)), 15),
        "manager's save among 200 steps": (
            lambda: pk.CheckpointManager(run, keep=None).save(200, small_model(1), overwrite=True),
            15,
        ),
        "manager's save that prunes 198": (
            lambda: pk.CheckpointManager("s3://bucket/pruned").save(200, small_model(1), overwrite=True),
            15,
        ),
    }
