"""A training step of sharded embedding tables, beside torchrec and DTensor.

python -m benchmarks.embeddings [case ...], where a case is any part of a row's name.
"""

from __future__ import annotations

import importlib.util
import logging
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

import parakit as pk
from tests.ranks import run_ranks

RANKS, WARM_UP, STEPS, RATE = 4, 3, 45, 0.1
Step = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    style: str
    tables: int
    rows: int
    columns: int
    bags: int
    ids_a_bag: int  # On average. 0 stands for nn.Embedding, with one id in the place of each bag.

    @property
    def name(self) -> str:
        batch = f"{self.bags:,} bags of about {self.ids_a_bag}" if self.ids_a_bag else f"{self.bags:,} ids"
        return f"{self.style}, {self.tables} × ({self.rows:,} × {self.columns}), {batch}"

    def weight(self, table: int) -> Tensor:
        return torch.randn(self.rows, self.columns, generator=torch.Generator().manual_seed(table))

    def batch(self) -> list[tuple[Tensor, Tensor]]:
        """This rank's ids and bag lengths, for each table."""
        torch.manual_seed(dist.get_rank())
        shape = (self.tables, self.bags)
        lengths = torch.randint(2 * self.ids_a_bag + 1, shape) if self.ids_a_bag else torch.ones(shape).long()
        return [(torch.randint(self.rows, (int(row.sum()),)), row) for row in lengths]


CASES = [
    *(
        Case(style, *sizes)
        for sizes in [(1, 400_000, 64, 1024, 20), (4, 100_000, 64, 512, 10), (26, 10_000, 32, 512, 2)]
        for style in ("row-wise", "column-wise", "table-wise")
    ),
    Case("row-wise", 1, 100_000, 64, 8192, 0),
]


def training_step(module: nn.Module, forward: Step) -> Step:
    optimizer = torch.optim.SGD(module.parameters(), lr=RATE)

    def step() -> Tensor:
        optimizer.zero_grad()
        output = forward()
        output.square().mean().backward()
        optimizer.step()
        return output.detach()

    return step


def with_parakit(case: Case, *, together: bool) -> Step:
    def table(index: int) -> nn.Module:
        if case.ids_a_bag:
            return nn.EmbeddingBag.from_pretrained(case.weight(index), freeze=False, mode="sum")
        return nn.Embedding.from_pretrained(case.weight(index), freeze=False)

    split = {"row-wise": pk.Rowwise("dp"), "column-wise": pk.Colwise("dp")}
    styles = {str(index): split.get(case.style, pk.Tablewise(index % RANKS)) for index in range(case.tables)}
    tables = nn.ModuleList(map(table, range(case.tables)))
    pk.shard(tables, pk.ShardingPlan(pk.Mesh(dp=RANKS), styles, batch="dp"))
    inputs = [
        (ids, lengths.cumsum(0) - lengths) if case.ids_a_bag else (ids,) for ids, lengths in case.batch()
    ]
    if together:
        return training_step(tables, lambda: torch.cat(pk.look_up(tables, inputs), 1))
    return training_step(tables, lambda: torch.cat([t(*x) for t, x in zip(tables, inputs, strict=True)], 1))


def with_torchrec(case: Case) -> Step:
    import torchrec
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    names = [f"t{index:02}" for index in range(case.tables)]
    configs = [
        torchrec.EmbeddingBagConfig(case.rows, case.columns, name, feature_names=[name]) for name in names
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    placings = {
        name: {
            "row-wise": sharding_plan.row_wise(),
            "column-wise": sharding_plan.column_wise(list(range(RANKS))),
            "table-wise": sharding_plan.table_wise(index % RANKS),
        }[case.style]
        for index, name in enumerate(names)
    }
    plan = sharding_plan.construct_module_sharding_plan(tables, placings, local_size=RANKS, device_type="cpu")
    assert {entry.compute_kernel for entry in plan.values()} == {"dense"}
    sharders = [EmbeddingBagCollectionSharder()]
    model = DistributedModelParallel(tables, plan=ShardingPlan({"": plan}), sharders=sharders)
    state = model.state_dict()
    for index, name in enumerate(names):
        for shard in state[f"embedding_bags.{name}.weight"].local_shards():
            box = pk.Box(shard.metadata.shard_offsets, shard.metadata.shard_sizes)
            shard.tensor.data.copy_(case.weight(index)[box.slices])
    ids, lengths = map(torch.cat, zip(*case.batch(), strict=True))

    def forward() -> Tensor:
        return model(torchrec.KeyedJaggedTensor(names, ids, lengths=lengths)).values()

    return training_step(model, forward)


def with_dtensor(case: Case) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    table = nn.Embedding.from_pretrained(case.weight(0), freeze=False)
    style = RowwiseParallel(input_layouts=Shard(0), output_layouts=Shard(0))
    parallelize_module(table, init_device_mesh("cpu", (RANKS,)), style)
    table.weight.register_hook(lambda grad: grad.div_(RANKS))
    ((ids, _),) = case.batch()
    return training_step(table, lambda: table(ids))


def measure(cases: list[Case]) -> list[list[float]]:
    """For each case, the median seconds of a step: through look_up, table by table, and the peer's."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = []
    for case in cases:
        peer = with_torchrec if case.ids_a_bag else with_dtensor
        steps = [with_parakit(case, together=True), with_parakit(case, together=False), peer(case)]
        times: list[list[float]] = [[] for _ in steps]
        for turn in range(WARM_UP + STEPS):
            outputs = []
            for side in ((turn + offset) % len(steps) for offset in range(len(steps))):
                dist.barrier()
                start = time.perf_counter()
                outputs.append(steps[side]())
                dist.barrier()
                times[side].append(time.perf_counter() - start)
            outputs = [output.sort().values for output in outputs]  # torchrec orders tables by rank.
            torch.testing.assert_close(outputs[1:], outputs[:-1], rtol=1e-4, atol=1e-4)
        results.append([statistics.median(side[WARM_UP:]) for side in times])
    return results


def main(wanted: list[str]) -> None:
    cases = [case for case in CASES if not wanted or any(part in case.name for part in wanted)]
    if importlib.util.find_spec("torchrec") is None:
        print("torchrec is not installed, so only the case against DTensor runs.\n")
        cases = [case for case in cases if not case.ids_a_bag]
    print(f"| Embedding step, SGD, {RANKS} ranks | peer | `look_up` | table by table |\n|---|---|---|---|")
    for case, (*ours, theirs) in zip(cases, run_ranks(RANKS, measure, cases, timeout=900)[0], strict=True):
        cells = [f"{t * 1e3:.1f} ms, {t / theirs:.2f}×, {'met' if t <= theirs else 'missed'}" for t in ours]
        peer = "torchrec" if case.ids_a_bag else "DTensor"
        print(f"| {case.name} | {peer} {theirs * 1e3:.1f} ms | {' | '.join(cells)} |")
    print("\nTarget: no slower than the peer.")


if __name__ == "__main__":
    main(sys.argv[1:])
