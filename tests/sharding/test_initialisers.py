"""`init=True` gives each tensor the distribution of an ordinary build, or raises."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import parakit as pk
from tests.sharding.oracle import failures_of

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

PLAN = pk.ShardingPlan(pk.Mesh(dp=1), fully_shard="dp")


class Zeroed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(64, 64, bias=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.inner.weight)


class Small(nn.Module):
    """As nanoGPT: a tie, and `_init_weights` over all layers."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(96, 64), nn.Linear(64, 96)
        self.head.weight = self.embed.weight
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.01)

    def forward(self, ids):
        return self.head(self.embed(ids))


class Written(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(64, 64)
        self.start()

    def start(self):
        self.inner.weight.data.uniform_(-0.001, 0.001)


class SmallThroughData(Small):
    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_(std=0.01)


def llama(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, **sizes, **options))


def gpt2():
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_head=2, n_layer=4, n_positions=64)
    return transformers.GPT2LMHeadModel(config)


def lora(**options):
    return peft.get_peft_model(llama(), peft.LoraConfig(r=32, target_modules=["q_proj"], **options))


def changed(build, name, make):
    """The model, with `make(what was there)` under a name."""
    model = build()
    parent, _, attribute = name.rpartition(".")
    holder = model.get_submodule(parent)
    setattr(holder, attribute, make(getattr(holder, attribute, None)))
    return model


def two_layers():
    return nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64))


def tied():
    model = two_layers()
    model[1].weight = model[0].weight
    return model


def zeroed_by_hand(build, name):
    model = build()
    nn.init.zeros_(model.get_parameter(name))
    return model


Q = "model.layers.0.self_attn.q_proj"
RIGHT = {
    "a tied Llama with a padding row": partial(llama, tie_word_embeddings=True, pad_token_id=0),
    "GPT-2, which rescales some layers": gpt2,
    "LoRA": lora,
    "Gaussian LoRA with a saved head": partial(
        lora, init_lora_weights="gaussian", modules_to_save=["lm_head"]
    ),
    "a layer of one's own, added": partial(changed, llama, "model.extra", lambda _: Zeroed()),
    "a layer of one's own, in another's place": partial(changed, llama, Q, lambda _: Zeroed()),
    "a new head": partial(changed, llama, "lm_head", lambda _: nn.Linear(64, 32)),
    "a model within a model": lambda: nn.Sequential(llama(), nn.Linear(64, 64)),
    "_init_weights over a tie": Small,
    "_init_weights that writes through .data": SmallThroughData,
    "a layer added after _init_weights": partial(changed, Small, "extra", lambda _: nn.Linear(64, 64)),
    "copied layers": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 2
    ),
    "a copy of a model": lambda: copy.deepcopy(two_layers()),
}
REFUSED = {
    "either may have made it": tied,
    "constructor of Written writes through `.data`": Written,
    "'1.weight': code other than": partial(zeroed_by_hand, two_layers, "1.weight"),
    "'lm_head.weight': code other than": partial(zeroed_by_hand, llama, "lm_head.weight"),
    "not made by its Linear": partial(changed, two_layers, "1.weight", lambda old: nn.Parameter(old * 0)),
    "may be new": partial(changed, llama, Q, lambda old: nn.Sequential(old, nn.ReLU())),
    "either may have been replaced": partial(
        changed, partial(llama, tie_word_embeddings=True), "lm_head", lambda _: nn.Linear(64, 96, bias=False)
    ),
    "other than plain LoRA": partial(lora, init_lora_weights="nora"),
}


def on_meta(build):
    with torch.device("meta"):
        return build()


def as_an_ordinary_build(build):
    torch.manual_seed(0)
    found = pk.full_parameters(pk.shard(on_meta(build), PLAN, init=True))
    for name, expected in build().named_parameters():
        assert found[name].eq(0).sum() == expected.eq(0).sum(), name
        slack = 5 * expected.std().item() / expected.numel() ** 0.5
        assert found[name].std().item() == pytest.approx(expected.std().item(), abs=slack), name
        assert found[name].mean().item() == pytest.approx(expected.mean().item(), abs=slack * 1.5), name


def refused(build, message):
    model = on_meta(build)
    before = list(model.parameters())
    with pytest.raises(pk.ShardingError, match=f"{message}.*a function of a module as `init`"):
        pk.shard(model, PLAN, init=True)
    assert set(model.parameters()) == set(before)


CASES = {
    **{name: partial(as_an_ordinary_build, build) for name, build in RIGHT.items()},
    **{f"refused: {message}": partial(refused, build, message) for message, build in REFUSED.items()},
}


@pytest.fixture(scope="module")
def failures(run_ranks):
    return failures_of(1, CASES)


@pytest.mark.parametrize("case", CASES)
def test_init(failures, case):
    assert not failures[case], failures[case]
