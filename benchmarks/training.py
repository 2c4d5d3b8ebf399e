"""A training step under a parakit plan, beside the same sharding written by hand, eager and with each
block compiled; the first step by depth; and a huge dry run.

python -m benchmarks.training [fsdp] [tp] [2d] [depth] [dry-run] [--steps N] [--only eager|compiled]
"""

from __future__ import annotations

import argparse
import gc
import itertools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import parakit as pk
from benchmarks.side_by_side import parse_cases, print_head, print_row, time_in_turns
from tests.ranks import run_ranks

MESHES = {"fsdp": {"dp": 2}, "tp": {"tp": 2}, "2d": {"dp": 2, "tp": 2}}
MODES = ["eager", "compiled"]
COLUMNS, ROWS = ("q", "k", "v", "gate", "up"), ("out", "down")
STYLES = {f"*.{name}": (pk.Colwise if name in COLUMNS else pk.Rowwise)("tp") for name in COLUMNS + ROWS}
VOCABULARY, ROWS_A_STEP, LENGTH = 2048, 8, 128
TARGET, DRY_RUN_TARGET_S = 1.03, 10
DEPTHS, DEPTH_TARGET = (40, 400), 1.25  # The first step's time for each block, deep over shallow.


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, head_dim: int, key_width: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q = nn.Linear(width, width, bias=False)
        self.k, self.v = (nn.Linear(width, key_width, bias=False) for _ in range(2))
        self.out = nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (f(h).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for f in (self.q, self.k, self.v))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self, vocabulary: int, layers: int, width: int, *block: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(*(Block(width, *block) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embed(tokens))))


def by_hand(model: Decoder, axes: dict[str, int]) -> None:
    mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    for block in model.layers:
        if "tp" in axes:
            styles = {
                name: ColwiseParallel() if name in COLUMNS else RowwiseParallel() for name in COLUMNS + ROWS
            }
            parallelize_module(block, mesh["tp"], styles)
        if "dp" in axes:
            fully_shard(block, mesh=mesh["dp"])
    if "dp" in axes:
        fully_shard(model, mesh=mesh["dp"])


def by_plan(model: Decoder, axes: dict[str, int]) -> None:
    styles, fsdp_axis = STYLES if "tp" in axes else {}, "dp" if "dp" in axes else None
    pk.shard(model, pk.ShardingPlan(pk.Mesh(axes), styles, fully_shard=fsdp_axis, units={Block}))


def trainer(
    apply: Callable[[Decoder, dict[str, int]], None], axes: dict[str, int], compiled: bool
) -> Callable[[], float]:
    """A function that takes one step and returns its loss."""
    torch.manual_seed(0)
    model = Decoder(VOCABULARY, 4, 512, 1408, 64, 512)
    batch = torch.randint(VOCABULARY, (ROWS_A_STEP, LENGTH + 1))
    batch = batch.chunk(axes.get("dp", 1))[pk.Mesh(axes).coordinate(dist.get_rank()).get("dp", 0)]
    apply(model, axes)
    for block in model.layers if compiled else ():
        # FSDP's hooks stay outside the graph, either way.
        block.forward = torch.compile(block.forward, fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> float:
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def time_steps(axes: dict[str, int], steps: int, compiled: bool) -> list[list[float]]:
    return time_in_turns([trainer(apply, axes, compiled) for apply in (by_hand, by_plan)], steps)


def report_steps(cases: list[str], modes: list[str], steps: int) -> None:
    print_head("A decoder step")
    for mode, case in itertools.product(modes, cases):
        mesh = pk.Mesh(MESHES[case])
        hand, ours = run_ranks(mesh.size, time_steps, mesh.axes, steps, mode == "compiled", timeout=900)[0]
        print_row(f"{mesh}, {mode}", hand, ours, TARGET)


def time_first_steps() -> list[float]:
    """CPU seconds of the first step at each depth. A model of one block takes the process's own start-up."""
    seconds = []
    for depth in (1, *DEPTHS):
        model = Decoder(32, depth, 16, 32, 4, 16)
        by_plan(model, {"tp": 2})
        gc.collect()
        start = time.process_time()
        model(torch.zeros(2, 4, dtype=torch.int64)).sum().backward()
        seconds.append(time.process_time() - start)
    return seconds[1:]


def report_depth() -> None:
    shallow, deep = run_ranks(2, time_first_steps, timeout=300)[0]
    ratio = deep / shallow * DEPTHS[0] / DEPTHS[1]
    print(f"\n| The first step | {DEPTHS[0]} blocks | {DEPTHS[1]} blocks | Ratio for each block | Target | |")
    print("|---|---|---|---|---|---|")
    print(
        f"| Mesh(tp=2), CPU time | {shallow:.2f} s | {deep:.2f} s | {ratio:.2f}× | ≤ {DEPTH_TARGET}× | "
        f"{'met' if ratio <= DEPTH_TARGET else 'missed'} |"
    )


def report_dry_run() -> None:
    with torch.device("meta"):
        model = Decoder(128_256, 126, 16_384, 53_248, 128, 1024).bfloat16()
    plan = pk.ShardingPlan(pk.Mesh(dp=2048, tp=8), STYLES, fully_shard="dp", units={Block})
    start = time.perf_counter()
    run = plan.dry_run(model, tokens=8192)
    tables = [run.to_frame(by=by) for by in ("rank", "module", "axis")]
    seconds = time.perf_counter() - start
    count = sum(param.numel() for param in model.parameters())
    print("\n| A dry run, with its three tables | parakit | Target | |\n|---|---|---|---|")
    print(
        f"| Llama-3-405B shapes ({count / 1e9:.0f}B parameters), {len(tables[0]):,} ranks | {seconds:.2f} s "
        f"| ≤ {DRY_RUN_TARGET_S} s | {'met' if seconds <= DRY_RUN_TARGET_S else 'missed'} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODES, help="one way to run the blocks")
    arguments = parse_cases(parser, [*MESHES, "depth", "dry-run"])
    if meshes := [case for case in arguments.cases if case in MESHES]:
        report_steps(meshes, [arguments.only] if arguments.only else MODES, arguments.steps)
    if "depth" in arguments.cases:
        report_depth()
    if "dry-run" in arguments.cases:
        report_dry_run()


if __name__ == "__main__":
    main()
