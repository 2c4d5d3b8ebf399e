"""Save and load plans for a Llama-3-8B-shaped model, beside the planner of torch's DCP."""

import gc
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultSavePlanner,
    SavePlan,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

import parakit as pk
from parakit.geometry.shards import _shards
from parakit.planning.chunks import chunks_of

LAYER = {
    "q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096),
    "gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336),
    "attention_norm": (4096,), "mlp_norm": (4096,),
}  # fmt: skip
SHAPES = {f"layers.{index}.{name}": shape for index in range(32) for name, shape in LAYER.items()}
SHAPES |= {"embed": (128256, 4096), "norm": (4096,), "head": (128256, 4096)}


def row_specs(ranks: int) -> dict[str, pk.TensorSpec]:
    layout = pk.Layout(pk.Mesh(dp=ranks), "dp")
    return {name: pk.TensorSpec(shape, "bfloat16", layout) for name, shape in SHAPES.items()}


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        _shards.cache_clear()
        chunks_of.cache_clear()
        gc.collect()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def save_plan(ranks: int) -> None:
    plan = pk.plan_save(row_specs(ranks))
    plan.bytes_per_rank()
    plan.writes(0)


def both_plans(ranks: int, listed: bool) -> None:
    plan = pk.plan_load(pk.plan_save(row_specs(ranks)), row_specs(ranks * 3 // 4))
    plan.bytes_read_per_rank()
    for rank in range(plan.world_size if listed else 0):
        plan.reads(rank)


def dcp_seconds(ranks: int) -> float:
    """Only the coordinator's global plan: making and gathering the ranks' local plans is not counted."""
    specs, properties = row_specs(ranks), TensorProperties(dtype=torch.bfloat16)

    def item(name: str, box: pk.Box) -> WriteItem:
        chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
        data = TensorWriteData(chunk, properties, torch.Size(SHAPES[name]))
        return WriteItem(MetadataIndex(name, box.offsets), WriteItemType.SHARD, tensor_data=data)

    local_plans = [
        SavePlan(
            [item(name, box) for name, spec in specs.items() for box in spec.boxes(rank)], planner_data={}
        )
        for rank in range(ranks)
    ]
    planner = DefaultSavePlanner()
    planner.set_up_planner({}, is_coordinator=True)
    return best_seconds(lambda: planner.create_global_plan(local_plans), 1)


def main() -> None:
    print(f"## Planning, {len(SHAPES)} tensors\n")
    print("| Work | parakit | Beside | Ratio | Target |\n|---|---|---|---|---|")
    ours, theirs = best_seconds(lambda: save_plan(1024), 5), dcp_seconds(1024)
    verdict = "met" if theirs / ours >= 100 else "missed"
    print(
        f"| save plan, 1,024 ranks | {ours * 1000:.1f} ms | DCP {theirs:.1f} s | {theirs / ours:,.0f}× "
        f"| ≥ 100×: {verdict} |"
    )
    for listed, form in ((False, "as arrays"), (True, "every read listed")):
        small, large = (best_seconds(partial(both_plans, n, listed), 2) for n in (1024, 16384))
        verdict = "met" if large / small <= 20 else "missed"
        print(
            f"| save and load plans, 16,384 → 12,288 ranks, {form} | {large:.3f} s "
            f"| 1,024 → 768: {small:.3f} s | {large / small:.1f}× | ≤ 20×: {verdict} |"
        )


if __name__ == "__main__":
    main()
