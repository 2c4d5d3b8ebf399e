"""What benchmarks.cluster runs in other processes. torch is imported late, inside what is timed."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

RANKS, LAYERS, WIDTH, BATCH, TOKENS, TINY_CALLS = 4, 4, 512, 8, 128, 200


def first_work(goal: str) -> None:
    import torch
    import torch.distributed as dist

    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    dist.all_reduce(weight.grad)
    if goal == "optimizer":
        torch.optim.SGD([weight], lr=1).step()


def time_cluster(goal: str) -> float:
    """From before parakit is imported, with no fork server running."""
    started = time.monotonic()
    import parakit as pk

    with pk.Cluster(RANKS, device="cpu") as cluster:
        cluster.run(first_work, goal)
        return time.monotonic() - started


def time_spawn(goal: str) -> float:
    """From the call of spawn, until the last rank has done its work. The ranks' exit is not counted."""
    import torch.multiprocessing

    ends = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        torch.multiprocessing.spawn(spawned, (goal, folder, ends), nprocs=RANKS)
        return max(ends.get() for _ in range(RANKS)) - started


def spawned(rank: int, goal: str, folder: str, ends: Any) -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    first_work(goal)
    ends.put(time.monotonic())
    dist.barrier()
    dist.destroy_process_group()


@functools.cache
def training_step() -> Callable[[], None]:
    import torch
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    warnings.filterwarnings("ignore", ".*returned a view tensor")  # Nothing changes it in place.
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(1024, WIDTH), *layers, nn.Linear(WIDTH, 1024))
    mask = nn.Transformer.generate_square_subsequent_mask(TOKENS)
    mesh = init_device_mesh("cpu", (2,))
    for layer in layers:
        layer.forward = functools.partial(layer.forward, src_mask=mask, is_causal=True)
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(1024, (BATCH, TOKENS + 1)).chunk(2)[mesh.get_rank()]

    def step() -> None:
        nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(work: str) -> float:
    """The seconds of one training step, or of one tiny all_reduce."""
    import torch
    import torch.distributed as dist

    call = training_step() if work == "step" else functools.partial(dist.all_reduce, torch.zeros(1))
    count = 1 if work == "step" else TINY_CALLS
    dist.barrier()
    started = time.perf_counter()
    for _ in range(count):
        call()
    dist.barrier()
    return (time.perf_counter() - started) / count


def share_of_a_core_while_waiting() -> float:
    import torch.distributed as dist

    dist.barrier()
    started, used = time.perf_counter(), time.process_time()
    time.sleep(2 * (dist.get_rank() == 0))
    dist.barrier()
    return (time.process_time() - used) / (time.perf_counter() - started)


def serve() -> None:
    """Under torchrun: measures the work that each line of stdin names, and sleeps in between."""
    import torch.distributed as dist

    dist.init_process_group("gloo")
    while True:
        work = [sys.stdin.readline().strip() if os.environ["RANK"] == "0" else None]
        dist.broadcast_object_list(work)
        if not work[0]:
            break
        took = measure(work[0])
        if dist.get_rank() == 0:
            print(took, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve()
    else:
        print({"cluster": time_cluster, "spawn": time_spawn}[sys.argv[1]](sys.argv[2]))
