"""Saves, loads and the stall of a background save for CUDA tensors, beside DCP and a bare pinned copy."""

from __future__ import annotations

import os
import random
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import parakit as pk

TENSORS, ROWS, COLUMNS, ROUNDS = 16, 4096, 4096, 7


def measure(folder: Path, device: torch.device) -> dict[str, float]:
    """Median seconds of the slowest rank. Each rank holds 1.07 GB on a GPU, or an eighth of it on the CPU."""
    warnings.simplefilter("ignore")
    streams, rows = torch.get_device_module(device), ROWS if device.type == "cuda" else ROWS // 8
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    pieces = [torch.randn(rows, COLUMNS, device=device) for _ in range(TENSORS)]
    state = {
        f"w{i}": dist.tensor.DTensor.from_local(p, mesh, [dist.tensor.Shard(0)]) for i, p in enumerate(pieces)
    }
    copies = [torch.empty_like(piece, device="cpu", pin_memory=piece.is_cuda) for piece in pieces]
    host, scratch = dist.new_group(backend="gloo"), folder / "scratch"

    def writer(path: Path) -> Any:
        return dcp.FileSystemWriter(path, sync_files=False)

    pk.save(folder / "ours", state, fsync=False)
    dcp.save(state, storage_writer=writer(folder / "dcp"), process_group=host)
    # DCP keeps its pinned copy from save to save only when it is asked to.
    stager = dcp.FileSystemWriter(scratch, sync_files=False, cache_staged_state_dict=device.type == "cuda")
    contenders: dict[str, Callable[[], Any]] = {
        "save": lambda: pk.save(scratch, state, fsync=False),
        "DCP save": lambda: dcp.save(state, storage_writer=writer(scratch), process_group=host),
        "load": lambda: pk.load(folder / "ours", state),
        "DCP load": lambda: dcp.load(state, checkpoint_id=folder / "dcp", process_group=host),
        "stall": lambda: pk.save_async(scratch, state, fsync=False),
        "DCP stall": lambda: dcp.async_save(state, storage_writer=stager, process_group=host),
        "copy": lambda: [
            copy.copy_(piece, non_blocking=True) for copy, piece in zip(copies, pieces, strict=True)
        ],
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(ROUNDS + 1):
        for name in random.Random(number).sample(list(contenders), len(contenders)):
            streams.synchronize()
            dist.barrier(host)
            started = time.perf_counter()
            result = contenders[name]()
            streams.synchronize()
            seconds = torch.tensor(time.perf_counter() - started)
            if name.endswith("stall"):
                result.result()
            dist.all_reduce(seconds, dist.ReduceOp.MAX, group=host)
            times[name].append(seconds.item())
            if dist.get_rank() == 0:
                shutil.rmtree(scratch, ignore_errors=True)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def table() -> str:
    gpus = torch.cuda.device_count()
    with (
        tempfile.TemporaryDirectory(dir=os.environ.get("PARAKIT_BENCH_FOLDER")) as folder,
        pk.Cluster(max(gpus, 1), guard=False) as cluster,
    ):
        took = cluster.run(measure, Path(folder), torch.device("cuda" if gpus else "cpu"))[0]
    lines = [
        "| Work, in seconds | parakit | DCP | Bare copy | Result | Target |",
        "|---|---|---|---|---|---|",
    ]
    for work in ("save", "load", "stall"):
        ours, theirs, copy = took[work], took[f"DCP {work}"], took["copy"]
        if work == "stall":
            result, target, is_met = f"{ours / copy:.2f}× the copy", "≤ 1.25×", ours <= 1.25 * copy
        else:
            result, target, is_met = f"{theirs / ours:.1f}× DCP", "≥ 3×", theirs >= 3 * ours
        verdict = f"{target}: {'met' if is_met else '**missed**'}" if gpus else "None on the CPU"
        lines.append(f"| {work} | {ours:.4f} | {theirs:.4f} | {copy:.4f} | {result} | {verdict} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
