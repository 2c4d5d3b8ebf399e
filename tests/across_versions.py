"""Saves under each of several Pythons, and resumes each checkpoint under all of them.

Usage: python -m tests.across_versions PYTHON PYTHON...
"""

import subprocess
import sys
import tempfile
from pathlib import Path


def training(seed, mesh, styles):
    import torch

    import parakit as pk

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(7, 13), torch.nn.Tanh(), torch.nn.Linear(13, 5)).double()
    if mesh:
        pk.shard(model, pk.ShardingPlan(mesh, styles, fully_shard="dp"))
    optim = torch.optim.AdamW(model.parameters(), lr=0.1)
    return {"model": model, "optim": optim, "schedule": torch.optim.lr_scheduler.MultiStepLR(optim, [3])}


def train(state, steps):
    import torch

    for _ in range(steps):
        loss = state["model"](torch.linspace(-1, 1, 21).view(3, 7).double()).square().mean()
        loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        state["schedule"].step()
    return loss.item()


def save(path):
    import parakit as pk

    state = training(0, pk.Mesh(dp=2, tp=2), {"0": pk.Colwise("tp"), "2": pk.Rowwise("tp")})
    train(state, 2)
    pk.save(path, state)


def resume(path):
    import parakit as pk

    resumed = train(pk.load(path, training(1, pk.Mesh(dp=3), {})), 3)
    expected = train(training(0, None, {}), 5)
    assert abs(resumed - expected) < 1e-12, (resumed, expected)


def main(arguments):
    if arguments[0] in ("save", "resume"):
        from tests.ranks import run_ranks

        run_ranks(*{"save": (4, save), "resume": (3, resume)}[arguments[0]], arguments[1])
        return
    for writer in arguments:
        with tempfile.TemporaryDirectory() as folder:
            for python, action in [(writer, "save")] + [(reader, "resume") for reader in arguments]:
                command = [python, "-m", "tests.across_versions", action, Path(folder) / "ckpt"]
                subprocess.run(command, check=True, timeout=600)
                print(f"{action}d under {python}")


if __name__ == "__main__":
    main(sys.argv[1:])
