"""Dry runs of a small Llama, beside its steps on one GPU. The times mean something only on an idle one."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import parakit as pk
from tests.gpu.conftest import modes

IDS = torch.arange(4 * 2048).view(4, 2048) * 7 % 32_000
PLAIN = {"input_ids": IDS, "labels": IDS}
PADDED = {**PLAIN, "attention_mask": (torch.arange(2048) < torch.tensor([[1500], [2048]] * 2)).long()}
CASES = {
    "bfloat16": (PLAIN, {}),
    "padded rows": (PADDED, {}),
    "recompute, 2 microbatches": (PLAIN, {"recompute": lambda m: hasattr(m, "self_attn"), "microbatches": 2}),
}


def llama(device):
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 6, "vocab_size": 32_000}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=16, num_key_value_heads=4, use_cache=False)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config)


def plan_of(model, options):
    units, dtype = {type(model.model.layers[0])}, torch.bfloat16
    return pk.ShardingPlan(pk.Mesh(dp=1), fully_shard="dp", units=units, param_dtype=dtype, **options)


def peak_and_seconds(batch, options):
    """Of a steady step. The peak includes cuBLAS's workspaces, which a dry run leaves to `reserved`."""
    model = llama("cuda")
    pk.shard(model, plan_of(model, options))
    optimizer, times = torch.optim.AdamW(model.parameters()), []
    for _ in range(6):
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        pk.forward_backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return torch.cuda.max_memory_allocated(), min(times[1:])


def on_the_gpu():
    found = {}
    for name, case in CASES.items():
        found[name] = peak_and_seconds(*case)
        gc.collect()
    return found, pk.Hardware.measure()


@pytest.fixture(scope="module")
def compared(lasting_ranks):
    def dry_run(batch, options):
        return plan_of(model, options).dry_run(model, batch=batch, hardware=hardware)

    pytest.importorskip("transformers")
    model, hardware = llama("meta"), pk.Hardware.local()
    with ThreadPoolExecutor() as pool:
        runs = {name: pool.submit(dry_run, *case) for name, case in CASES.items()}
        found, measured = lasting_ranks.run(on_the_gpu)[0]
    return runs, found, measured


@modes(1, ways=("nccl",))
@pytest.mark.parametrize("name", CASES)
def test_the_peak_is_near_the_allocators(compared, name, capsys):
    runs, found, _ = compared
    with capsys.disabled():
        print(f"\n{name}: the peak is {found[name][0]:,} bytes", end="")
        predicted = runs[name].result().fullest.peak_bytes
        print(f", and {predicted:,} in the dry run ({predicted / found[name][0] - 1:+.2%})")
    assert predicted == pytest.approx(found[name][0], rel=0.03)


@modes(1, ways=("nccl",))
@pytest.mark.parametrize("name", CASES)
def test_a_step_is_not_far_faster_than_predicted(compared, name, capsys):
    """Other work on the GPU only slows a step down, so this side alone can be asserted."""
    runs, found, measured = compared
    run, seconds = runs[name].result(), found[name][1]
    with capsys.disabled():
        print(f"\n{name}: a step takes {seconds * 1000:.1f} ms")
        for each in (run, replace(run, hardware=measured)):
            error = each.step_seconds / seconds - 1
            print(f"  {each.step_seconds * 1000:.1f} ms ({error:+.0%}) on {each.hardware}")
    assert run.step_seconds < 1.5 * seconds
