"""`pk.from_pretrained` of a 1 GB model on 2 ranks, beside transformers' `from_pretrained` and `fully_shard`.

python -m benchmarks.pretrained [--runs N]

Every run has new processes, which import and warm up on a tiny model first. The files are in the page cache.
Memory is the growth of a rank's peak resident set.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import parakit as pk
from tests.ranks import run_ranks

RANKS, ALLOWANCE = 2, 256e6
CASES = {"bfloat16, as stored": torch.bfloat16, "cast to float32": torch.float32}
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8, "vocab_size": 22000}
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 32}


def write(folder: Path, sizes: dict[str, int]) -> None:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=16, **sizes))
    model.to(torch.bfloat16).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]))
    model.save_pretrained(folder)


def ours(folder: Path, dtype: torch.dtype) -> Any:
    return pk.from_pretrained(folder, pk.Mesh(dp=RANKS), dtype)


def theirs(folder: Path, dtype: torch.dtype) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def measure(loader: Callable[[Path, torch.dtype], Any], root: Path, dtype: torch.dtype) -> tuple[float, ...]:
    """Seconds, the growth of peak memory, this rank's share, and a fingerprint of that share."""
    loader(root / "tiny", dtype)
    before = psutil.Process().memory_info().rss
    dist.barrier()
    start = time.perf_counter()
    model = loader(root / "large", dtype)
    dist.barrier()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    pieces = [parameter.to_local().detach() for parameter in model.parameters()]
    fingerprint = sum(piece[-1].double().sum().item() for piece in pieces)
    return seconds, peak - before, sum(piece.nbytes for piece in pieces), fingerprint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    transformers.logging.disable_progress_bar()
    multiprocessing.set_forkserver_preload(["transformers.models.llama.modeling_llama", "tests.ranks"])
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write(root / "tiny", TINY)
        write(root / "large", LARGE)
        print(f"Llama of {pk.open_checkpoint(root / 'large').nbytes / 1e9:.2f} GB on {RANKS} ranks")
        for label, dtype in CASES.items():
            found: dict[Any, list[Any]] = {ours: [], theirs: []}
            for _ in range(runs):
                for loader, results in found.items():
                    results.append(run_ranks(RANKS, measure, loader, root, dtype))
            assert [rank[2:] for rank in found[ours][0]] == [rank[2:] for rank in found[theirs][0]]
            (seconds, memory), (their_seconds, their_memory) = (
                [statistics.median(max(rank[column] for rank in run) for run in results) for column in (0, 1)]
                for results in found.values()
            )
            bound = found[ours][0][0][2] + ALLOWANCE
            print(f"{label}:")
            print(f"  time    {seconds:6.2f} s   target: under transformers' {their_seconds:.2f} s")
            print(
                f"  memory  {memory / 1e6:6.0f} MB  target: under transformers' {their_memory / 1e6:.0f} MB, "
                f"and at most a share plus 256 MB, {bound / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
