"""Dry runs with a batch, against the allocator, the FLOPs and the collectives of real ranks."""

from functools import cache, partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parakit as pk
from parakit.sharding.simulate.trace import Collective
from tests.sharding.allocator import measure
from tests.sharding.models import MLP, Block, Decoder, megatron

BF16 = {"param_dtype": torch.bfloat16}
IDS = torch.arange(8 * 128).view(8, 128) * 7 % 500
LABELLED = {"input_ids": IDS, "labels": IDS}


def next_token(logits, ids):
    return F.cross_entropy(logits.float().flatten(0, 1), ids.roll(-1, 1).flatten())


def mean(output, _):
    return output.float().square().mean()


def decoder(layers=2, **options):
    return Decoder(500, 64, layers, hidden=192, **options)


def pretrained(kind="Llama", **options):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        **{"vocab_size": 500, "num_hidden_layers": 2, **sizes, **options}
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora():
    import peft

    return peft.get_peft_model(pretrained(), peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))


def gpt2():
    import transformers

    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=500, n_positions=128, n_embd=64, n_layer=2, n_head=4)
    )


def wide_mlps():
    return nn.Sequential(*(MLP(256, 1024, 256) for _ in range(3)))


def convolutions():
    return nn.Sequential(
        *(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU()) for _ in range(12))
    )


class Mix(NamedTuple):
    build: object
    axes: dict
    options: dict = {}  # noqa: RUF012
    batch: object = LABELLED
    loss_fn: object = None
    optimizer: object = torch.optim.AdamW
    styles: object = None

    def plan(self):
        if self.styles is not None:
            return pk.ShardingPlan(pk.Mesh(**self.axes), self.styles, **self.options)
        with torch.device("meta"):
            return pk.auto_plan(self.build(), pk.Mesh(**self.axes), **self.options)


def own(axes, build=decoder, batch=IDS, **options):
    return Mix(build, axes, options, batch, next_token)


PADDED = {
    **LABELLED,
    "attention_mask": (torch.arange(128) < torch.tensor([90, 100] + [128] * 6)[:, None]).long(),
}
ROWS = torch.ones(16, 256)

QUICK = {
    "FSDP and TP": own({"dp": 2, "tp": 2}),
    "HSDP in bfloat16, deep and recomputed": own(
        {"rep": 2, "dp": 2}, partial(decoder, 6), recompute={Block}, **BF16
    ),
    "copies, with microbatches": own({"rep": 4}, microbatches=2),
}
SWEEP = {
    "FSDP": own({"dp": 4}),
    "TP, fused": own({"tp": 4}, partial(decoder, fused=True, n_kv_heads=4)),
    "attention dropout": own({"dp": 4}, partial(decoder, dropout=0.1)),
    "by hand, with SGD": Mix(
        decoder,
        {"dp": 2, "tp": 2},
        {"replicate": "dp"},
        IDS,
        next_token,
        partial(torch.optim.SGD, momentum=0.9),
        megatron(),
    ),
    "many microbatches": own({"dp": 2, "tp": 2}, batch=IDS.repeat(2, 1)[:12], microbatches=6),
    "wide MLPs, FSDP": Mix(wide_mlps, {"dp": 4}, {}, ROWS, mean),
    "wide MLPs, copies": Mix(wide_mlps, {"rep": 4}, {}, ROWS, mean),
    "wide MLPs, TP and foreach": Mix(
        wide_mlps, {"tp": 4}, {}, ROWS, mean, partial(torch.optim.Adam, foreach=True)
    ),
    "convolutions": Mix(convolutions, {"dp": 4}, {}, torch.ones(8, 8, 48, 48), mean),
    "Llama, FSDP": Mix(pretrained, {"dp": 4}),
    "Llama, FSDP and TP": Mix(pretrained, {"dp": 2, "tp": 2}),
    "Llama, bfloat16 and recompute": Mix(
        partial(pretrained, num_hidden_layers=6, use_cache=False), {"dp": 4}, {"recompute": 20_000, **BF16}
    ),
    "Llama, padded": Mix(pretrained, {"dp": 4}, {}, PADDED),
    "Llama, tied, eager attention": Mix(
        partial(pretrained, tie_word_embeddings=True, attn_implementation="eager"), {"dp": 2, "tp": 2}
    ),
    "Llama, LoRA": Mix(with_lora, {"dp": 2, "tp": 2}),
    "GPT-2": Mix(gpt2, {"dp": 4}, {"microbatches": 2}),
}
MIXES = QUICK | SWEEP


@cache
def measured(run_ranks, is_quick):
    mixes = QUICK if is_quick else SWEEP
    jobs = {name: (m.build, m.plan(), m.batch, m.loss_fn, m.optimizer) for name, m in mixes.items()}
    return run_ranks(4, lambda: {name: measure(*job) for name, job in jobs.items()}, timeout=600)


@cache
def simulated(name):
    mix = MIXES[name]
    options = {"batch": mix.batch, "loss_fn": mix.loss_fn, "optimizer": mix.optimizer}
    return mix.plan().dry_run(mix.build(), hardware=pk.Hardware.preset("h100", device="cpu"), **options)


@pytest.fixture(params=[*QUICK, *(pytest.param(name, marks=pytest.mark.sweep) for name in SWEEP)])
def pair(request, run_ranks):
    return simulated(request.param), [
        rank[request.param] for rank in measured(run_ranks, request.param in QUICK)
    ]


def test_the_peak_is_within_two_percent_of_the_allocators(pair):
    run, real = pair
    assert run.peak_bytes_per_rank().tolist() == pytest.approx([rank.peak for rank in real], rel=0.02)


def test_flops_are_exact(pair):
    run, real = pair
    assert run.flops_per_rank().tolist() == [rank.flops for rank in real]


def test_collectives_are_exact(pair):
    run, real = pair
    for traced in (*run.trace.ranks, *run.trace.others):
        listed = [event[:3] for event in traced.events() if isinstance(event, Collective)]
        assert listed == real[traced.ranks[0]].collectives
