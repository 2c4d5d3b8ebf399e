"""A training step with its sequence split, beside the same sharding written by hand; and a rank's peak
activation bytes, beside those of one process.

python -m benchmarks.sequences [sp] [cp] [cp-sp] [memory] [--steps N] [--length N]
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import parakit as pk
from benchmarks.side_by_side import parse_cases, print_head, print_row, time_in_turns
from benchmarks.training import COLUMNS, ROWS, STYLES, VOCABULARY, Block, Decoder
from tests.ranks import run_ranks

MESHES = {"sp": {"tp": 2}, "cp": {"cp": 2}, "cp-sp": {"cp": 2, "tp": 2}}
MEMORY_TARGET = 0.6
Loss = Callable[[Tensor], Tensor]  # From a batch of tokens to the loss that this rank differentiates.


def build() -> Decoder:
    torch.manual_seed(0)
    return Decoder(VOCABULARY, 4, 512, 1408, 64, 512)


def next_token_loss(model: nn.Module, batch: Tensor) -> Tensor:
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def traded(x: Tensor, mesh: DeviceMesh, cut_dim: int, join_dim: int) -> Tensor:
    """One all-to-all on (batch, positions, heads, width)."""
    arrived = all_to_all_single_autograd(torch.stack(x.chunk(mesh.size(), cut_dim)), None, None, mesh)
    return torch.cat(arrived.unbind(), join_dim)


def forward_by_heads(self: Block, mesh: DeviceMesh, x: Tensor) -> Tensor:
    """The block on a share of the sequence, as in DeepSpeed's Ulysses."""
    h = self.attention_norm(x)
    parts = (f(h).unflatten(-1, (-1, self.head_dim)) for f in (self.q, self.k, self.v))
    q, k, v = (traded(part, mesh, 2, 1).transpose(1, 2) for part in parts)
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + self.out(traded(heads.transpose(1, 2), mesh, 1, 2).flatten(2))
    h = self.mlp_norm(x)
    return x + self.down(F.silu(self.gate(h)) * self.up(h))


def split_between_layers(model: Decoder, mesh: DeviceMesh) -> None:
    """torch's sequence parallelism. Each norm's output is gathered once, for all layers that take it."""
    along = Shard(1)
    gather = PrepareModuleOutput(
        output_layouts=along, desired_output_layouts=Replicate(), use_local_output=False
    )
    for block in model.layers:
        norms = ("attention_norm", "mlp_norm")
        styles = {name: SequenceParallel() for name in norms}
        styles |= {name: ColwiseParallel() for name in COLUMNS}
        styles |= {name: RowwiseParallel(output_layouts=along) for name in ROWS}
        parallelize_module(block, mesh, styles)
        parallelize_module(block, mesh, dict.fromkeys(norms, gather))
    scatter = PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=along)
    head = ColwiseParallel(input_layouts=along, use_local_output=False)
    parallelize_module(model, mesh, {"embed": scatter, "norm": SequenceParallel(), "head": head})


def by_hand(model: Decoder, axes: dict[str, int]) -> Loss:
    mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    if "tp" in axes:
        split_between_layers(model, mesh["tp"])
    if "cp" in axes:
        for block in model.layers:
            block.forward = partial(forward_by_heads, block, mesh["cp"])
            fully_shard(block, mesh=mesh["cp"])
        fully_shard(model, mesh=mesh["cp"])

    def loss(batch: Tensor) -> Tensor:
        inputs, labels = batch[:, :-1], batch[:, 1:]
        if "cp" in axes:
            inputs, labels = (x.chunk(axes["cp"], 1)[mesh["cp"].get_local_rank()] for x in (inputs, labels))
        return F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())

    return loss


def by_plan(model: Decoder, axes: dict[str, int]) -> Loss:
    tp, cp = (axis if axis in axes else None for axis in ("tp", "cp"))
    styles = {**STYLES, "head": pk.Colwise("tp", keep_split=True)} if tp else {}
    pk.shard(
        model, pk.ShardingPlan(pk.Mesh(axes), styles, sequence=tp, context=cp, fully_shard=cp, units={Block})
    )
    return partial(next_token_loss, model)


def trainer(
    apply: Callable[[Decoder, dict[str, int]], Loss], axes: dict[str, int], length: int
) -> Callable[[], float]:
    """A function that takes one step and returns this rank's loss."""
    model = build()
    batch, loss_of = torch.randint(VOCABULARY, (1, length + 1)), apply(model, axes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    is_by_classes = apply is by_hand and "tp" in axes

    def step() -> float:
        with loss_parallel() if is_by_classes else nullcontext():
            loss = loss_of(batch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return (loss.full_tensor() if isinstance(loss, DTensor) else loss).item()

    return step


def time_steps(axes: dict[str, int], steps: int, length: int) -> list[list[float]]:
    return time_in_turns([trainer(apply, axes, length) for apply in (by_hand, by_plan)], steps, averaged=True)


def report_steps(cases: list[str], steps: int, length: int) -> None:
    print_head(f"A decoder step on {length:,} tokens")
    for case in cases:
        mesh = pk.Mesh(MESHES[case])
        seconds = run_ranks(mesh.size, time_steps, mesh.axes, steps, length, timeout=900)[0]
        print_row(f"{mesh}{', sequence' * ('tp' in mesh.axes)}", *seconds)


def activation_bytes(is_split: bool, length: int) -> int:
    """The allocator's peak in a forward and backward pass. Parameters and their gradients exist before."""
    model, batch = build(), torch.randint(VOCABULARY, (1, length + 1))
    if is_split:
        pk.shard(model, pk.ShardingPlan(pk.Mesh(cp=2), context="cp"))
    next_token_loss(model, batch).backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        next_token_loss(model, batch).backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes))


def report_memory(length: int) -> None:
    (whole,), split = (
        run_ranks(1, activation_bytes, False, length),
        max(run_ranks(2, activation_bytes, True, length)),
    )
    print(f"\n| Peak activation bytes on {length:,} tokens | One process | A rank | Ratio | Target | |")
    print("|---|---|---|---|---|---|")
    print(
        f"| Mesh(cp=2) | {whole / 2**20:.0f} MiB | {split / 2**20:.0f} MiB | {split / whole:.3f}× | "
        f"≤ {MEMORY_TARGET}× | {'met' if split <= MEMORY_TARGET * whole else 'missed'} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048, help="tokens in the sequence, a multiple of 4")
    arguments = parse_cases(parser, [*MESHES, "memory"])
    if arguments.length < 4 or arguments.length % 4:
        parser.error("the sharding by hand needs a length that is a multiple of 4")
    if meshes := [case for case in arguments.cases if case in MESHES]:
        report_steps(meshes, arguments.steps, arguments.length)
    if "memory" in arguments.cases:
        report_memory(arguments.length)


if __name__ == "__main__":
    main()
