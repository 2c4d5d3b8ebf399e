"""Dry runs, against the bytes that real ranks hold and send."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parakit as pk
from parakit.tensors.groups import process_group
from tests.sharding.models import MLP, Block, Decoder, megatron
from tests.sharding.oracle import Wiretap, each, in_order, local

GRID = pk.Mesh(dp=2, tp=2)
PLAN = pk.ShardingPlan(GRID, megatron(), fully_shard="dp", units={Block})
BATCH = torch.arange(24).view(4, 6) % 23


def partly_frozen():
    model = Decoder()
    model.layers[0].mlp.down.requires_grad_(False)
    model.register_buffer("table", torch.zeros(5, dtype=torch.int16))
    return model


def test_state_bytes_equal_those_on_real_ranks(run_ranks):
    def check(plan, kind, **options):
        with torch.device("meta"):
            run = plan.dry_run(partly_frozen(), optimizer=partial(kind, **options))
        model = pk.shard(partly_frozen(), plan)
        optimizer = pk.ShardedOptimizer(model.named_parameters(), kind, **options)
        model(BATCH).sum().backward()
        optimizer.step()
        held = {
            "parameters": model.parameters(),
            "buffers": model.buffers(),
            "gradients": [param.grad for param in model.parameters() if param.grad is not None],
            "optimizer": [value for state in optimizer.state.values() for value in state.values()],
        }
        measured = {kind: sum(local(tensor).nbytes for tensor in tensors) for kind, tensors in held.items()}
        assert run.to_frame().loc[dist.get_rank()].to_dict() == {**measured, "total": sum(measured.values())}

    def cases():
        check(PLAN, torch.optim.AdamW)
        check(PLAN, torch.optim.Adafactor)
        check(pk.ShardingPlan(in_order(GRID, [3, 0, 2, 1]), megatron()), torch.optim.SGD, momentum=0.9)
        check(pk.ShardingPlan(GRID, fully_shard="tp", replicate="dp"), torch.optim.Adam, amsgrad=True)

    run_ranks(4, cases)


def test_collective_bytes_equal_those_on_real_ranks(run_ranks):
    def check(plan, **options):
        build = partial(Decoder, hidden=20, **options)
        expected = plan.dry_run(build(), tokens=BATCH.numel()).bytes_per_axis()
        model = pk.shard(build(), plan)
        model(BATCH).sum().backward()
        with Wiretap() as tap:
            logits = model(BATCH)
            logits.backward(torch.ones_like(logits))
        axes = {"dp": "dp", "tp": "tp", "dp×tp": ("dp", "tp")}
        sizes = Counter()
        for _, group, size in tap.calls:
            sizes[group] += size
        measured = {name: sizes[process_group(GRID, axis).group_name] for name, axis in axes.items()}
        assert {axis: size for axis, size in measured.items() if size} == expected

    def cases():
        on_grid = partial(pk.ShardingPlan, GRID, units={Block})
        each(
            {
                "FSDP and TP": partial(check, PLAN),
                "fused": partial(check, on_grid(megatron(fused=True)), fused=True),
                "HSDP": partial(check, on_grid(fully_shard="tp", replicate="dp")),
                "copies": partial(check, on_grid(megatron(), replicate="dp")),
                "mixed precision": partial(
                    check, on_grid(megatron(), fully_shard="dp", param_dtype=torch.bfloat16)
                ),
                "own batches": partial(check, on_grid(megatron(), batch="tp")),
                "lone layers": partial(check, on_grid({"*.q": pk.Colwise("tp"), "*.down": pk.Rowwise("dp")})),
                "recomputed": partial(check, on_grid(megatron(), recompute={Block})),
                "a split vocabulary": partial(
                    check, on_grid({"embed": pk.Rowwise("tp"), "head": pk.Colwise("tp", keep_split=True)})
                ),
                "one parameter": partial(check, on_grid({"*.up.weight": pk.Layout(GRID, "tp")}, batch="tp")),
            }
        )

    run_ranks(4, cases)


def test_tables_and_text():
    model = nn.Sequential(nn.Sequential(MLP(100, 400, 100), MLP(100, 400, 100)))
    plan = pk.ShardingPlan(GRID, {"*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")}, fully_shard="dp")
    run = plan.dry_run(model, optimizer=torch.optim.SGD, tokens=10)
    assert repr(run).splitlines() == [
        "Dry run of 161,000 parameters on Mesh(dp=2, tp=2), with SGD",
        "Held by the fullest rank (0):",
        "  parameters     161 kB",
        "  buffers           0 B",
        "  gradients      161 kB",
        "  optimizer         0 B",
        "  total          322 kB",
        "Collectives of one rank in one step:",
        "  dp             645 kB",
        "  tp              16 kB",
        "Activations are not counted, nor are padding and the copies gathered for use.",
    ]
    assert run.to_frame(by="module")["parameters"].to_dict() == {"*.*.up": 80_800, "*.*.down": 80_400}
    assert run.to_frame(by="axis").iloc[-1].tolist() == ["tp", "all_reduce", "activations", 16_000]
    assert "tokens=" in plan.dry_run(model, optimizer=None).note
    for mistake in ({"tokens": 1.5}, {"optimizer": "adam"}, {"optimizer": torch.optim.LBFGS}):
        with pytest.raises(pk.ShardingError, match=next(iter(mistake))):
            plan.dry_run(model, **mistake)


def test_a_huge_model_on_a_huge_mesh():
    with torch.device("meta"):
        model = Decoder(128_256, 16_384, layers=16, hidden=53_248, n_heads=128, n_kv_heads=8)
    plan = pk.ShardingPlan(pk.Mesh(dp=2048, tp=8), megatron(), fully_shard="dp", units={Block})
    gradients = plan.dry_run(model).bytes_per_rank("gradients")
    copies = {"attn.out.bias": 8, "mlp.down.bias": 8, "norm.": 8, "embed": 8, "gain": 16_384}
    sizes = [
        p.nbytes * next((n for key, n in copies.items() if key in name), 1)
        for name, p in model.named_parameters()
    ]
    assert (len(gradients), gradients.sum()) == (16_384, sum(sizes))
