"""A pipeline's training step under a parakit plan, beside the same stages on torch's own runtime.

python -m benchmarks.pipelines [gpipe] [1f1b] [interleaved] [zero_bubble] [fsdp] [--steps N]
"""

from __future__ import annotations

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import parakit as pk
from benchmarks.side_by_side import Step, parse_cases, print_head, print_row, time_in_turns
from benchmarks.training import VOCABULARY, Block, Decoder
from tests.ranks import run_ranks

# The mesh, the schedule, torch's class for it, and the number of stages.
CASES = {
    "gpipe": ({"pp": 2}, "gpipe", pipelining.ScheduleGPipe, 2),
    "1f1b": ({"pp": 2}, "1f1b", pipelining.Schedule1F1B, 2),
    "interleaved": ({"pp": 2}, "interleaved", pipelining.ScheduleInterleaved1F1B, 4),
    "zero_bubble": ({"pp": 2}, "zero_bubble", pipelining.ScheduleInterleavedZeroBubble, 4),
    "fsdp": ({"pp": 2, "dp": 2}, "1f1b", pipelining.Schedule1F1B, 2),
}
LAYERS, ROWS, LENGTH, MICROBATCHES = 4, 8, 256, 4


def build() -> tuple[Decoder, Tensor, Tensor]:
    torch.manual_seed(0)
    model = Decoder(VOCABULARY, LAYERS, 512, 1408, 64, 512)
    inputs, labels = torch.randint(VOCABULARY, (2, ROWS, LENGTH))
    return model, inputs, labels


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def by_hand(case: str) -> Step:
    (axes, _, kind, count), (model, inputs, labels) = CASES[case], build()
    mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    position, each = mesh["pp"].get_local_rank(), LAYERS // count
    stages = []
    for index in range(position, count, axes["pp"]):
        blocks = model.layers[index * each : (index + 1) * each]
        part = nn.Sequential(
            *[model.embed] * (index == 0), *blocks, *[model.norm, model.head] * (index == count - 1)
        )
        for unit in (*blocks, part) if "dp" in axes else ():
            fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=False)
        stages.append(
            pipelining.PipelineStage(part, index, count, torch.device("cpu"), group=mesh.get_group("pp"))
        )
    if "dp" in axes:
        inputs, labels = (x.chunk(axes["dp"])[mesh["dp"].get_local_rank()] for x in (inputs, labels))
    schedule = kind(stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_of)
    optimizer = torch.optim.AdamW([param for stage in stages for param in stage.submod.parameters()], lr=1e-5)

    def step() -> float:
        losses: list[Tensor] = []
        if position == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=labels, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return sum(loss.item() for loss in losses) / MICROBATCHES * axes["pp"]

    return step


def by_plan(case: str) -> Step:
    (axes, schedule, _, count), (model, inputs, labels) = CASES[case], build()
    cuts = [f"layers.{index * LAYERS // count}" for index in range(1, count)]
    pipeline = pk.Pipeline("pp", schedule=schedule, microbatches=MICROBATCHES, cuts=cuts)
    shard = "dp" if "dp" in axes else None
    plan = pk.ShardingPlan(pk.Mesh(axes), pipeline=pipeline, fully_shard=shard, units={Block})
    optimizer = torch.optim.AdamW(pk.shard(model, plan).parameters(), lr=1e-5)
    batch = plan.share((inputs, labels))

    def step() -> float:
        loss = pk.forward_backward(model, batch, lambda logits, rows: loss_of(logits, rows[1]))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def time_steps(case: str, steps: int) -> list[list[float]]:
    return time_in_turns([by_hand(case), by_plan(case)], steps, averaged=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments = parse_cases(parser, list(CASES))
    print_head(f"A decoder step in {MICROBATCHES} microbatches")
    for case in arguments.cases:
        mesh = pk.Mesh(CASES[case][0])
        print_row(
            f"{mesh}, {CASES[case][1]}",
            *run_ranks(mesh.size, time_steps, case, arguments.steps, timeout=900)[0],
        )


if __name__ == "__main__":
    main()
