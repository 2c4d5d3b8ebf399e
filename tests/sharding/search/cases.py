"""Small models and machines on which different plans win."""

import torch
import transformers
from torch import nn

import parakit as pk

_SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}


def llama(width=32, layers=4, vocabulary=64):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **_SIZES, vocab_size=vocabulary))


def mixtral(width=32, layers=2, vocabulary=64):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.MixtralConfig(**sizes, **_SIZES, vocab_size=vocabulary, num_local_experts=4)
    return transformers.MixtralForCausalLM(config)


def gpt2(width=32, layers=2, vocabulary=64):
    """Its head is tied to its embedding, and it has dropout."""
    config = transformers.GPT2Config(
        vocab_size=vocabulary, n_embd=width, n_layer=layers, n_head=4, n_positions=2048, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config)


def mlp(width=16, layers=2):
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(layers)
        )
    )


def mean_square(output, _):
    return output.square().mean()


def tokens(rows, length):
    ids = torch.randint(64, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


H100 = pk.Hardware.preset("h100")
SLOW_NETWORK = pk.Hardware.preset("a100", ranks_per_host=1, inter_host_bandwidth=1e9)
CPU = pk.Hardware(
    memory=8e9,
    flops=1e11,
    memory_bandwidth=2e10,
    intra_host_bandwidth=1e9,
    inter_host_bandwidth=1e9,
    intra_host_latency=1e-4,
    launch_seconds=2e-6,
    device="cpu",
)
