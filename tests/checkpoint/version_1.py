"""The state in the checkpoint of format version 1 beside this file, which must open for ever.

That folder was written once, by `run_ranks(4, write, FOLDER)`. Never write it again.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn

import parakit as pk

FOLDER = Path(__file__).parent / "version_1_checkpoint"

PLAIN = {
    "step": 7,
    "milestones": Counter({25: 1}),
    "mixed": (1.5, float("inf"), 2**70, None, "é", b"\x00\xff", {3}, torch.bfloat16, np.float32(0.25)),
    "array": np.arange(4, dtype=np.int16),
}


def numbered(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) % 251).reshape(shape).to(dtype)


def tensors():
    """`divided` is replicated and long enough for several checksum blocks, so its writing is shared."""
    return {
        "columns": numbered(2, 3, dtype=torch.bfloat16),
        "divided": numbered(3, 7000, dtype=torch.uint8),
        "as_bytes": numbered(2, dtype=torch.complex128),
        "empty": numbered(0, 2),
    }


def make_training(place=lambda tensor: tensor):
    model = nn.Sequential(nn.Embedding(7, 2), nn.Linear(2, 7, bias=False))
    model[0].weight = model[1].weight = nn.Parameter(place(numbered(7, 2)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    moments = {"exp_avg": place(numbered(7, 2) / 2), "exp_avg_sq": place(numbered(7, 2) / 4)}
    optimizer.state[model[0].weight] = {"step": torch.tensor(3.0), **moments}
    return {"model": model, "optim": optimizer}


def write(folder):
    rank, mesh = torch.distributed.get_rank(), pk.Mesh(dp=2, tp=2)
    state = make_training(lambda tensor: pk.distribute(tensor, pk.Layout(mesh, ("tp", "dp")))) | tensors()
    state["columns"] = pk.distribute(state["columns"], pk.Layout(mesh.with_ranks([2, 3, 0, 1]), None, "tp"))
    if rank != 1:
        state["three_ranks"] = pk.distribute(
            numbered(2), pk.Layout(pk.Mesh(dp=3).with_ranks([0, 2, 3]), "dp")
        )
    if rank:
        state["irregular"] = pk.distribute(numbered(1), pk.Layout(mesh), source=None)
    pk.save(
        folder, state | PLAIN | {"own": pk.PerRank({"position": 10 * rank, "seed": torch.tensor([rank])})}
    )
