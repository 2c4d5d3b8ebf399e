"""Tiny transformers models, and comparisons with what transformers itself loads and saves."""

import json
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file

TOKENS = torch.arange(14).reshape(2, 7)
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = {**SIZES, "vocab_size": 41, "num_key_value_heads": 2}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}
DEEPSEEK = {
    **TEXT,
    **{
        "moe_intermediate_size": 8,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
    },
    **{"n_group": 1, "topk_group": 1, "kv_lora_rank": 8, "q_lora_rank": 8},
    **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
}
MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT)),
    "tied": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**TEXT, num_local_experts=12)),
    "qwen3_moe": lambda: tf.Qwen3MoeForCausalLM(
        tf.Qwen3MoeConfig(**TEXT, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8)
    ),
    "deepseek": lambda: tf.DeepseekV3ForCausalLM(tf.DeepseekV3Config(**DEEPSEEK)),
    "gpt_neox": lambda: tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**SIZES, vocab_size=41)),
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(vocab_size=41, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    ),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=41, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
    ),
    "bert": lambda: tf.BertModel(tf.BertConfig(**SIZES, vocab_size=41)),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**VISION)),
    "llava": lambda: tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(vision_config=tf.CLIPVisionConfig(**VISION), text_config=tf.LlamaConfig(**TEXT))
    ),
}


class Rearranged(tf.LlamaForCausalLM):
    """Stored with the kinds of conversion that no small published model has."""


def rearranged():
    from transformers import conversion_mapping
    from transformers import core_model_loading as ops

    rules = [
        ("qkv_proj", ["q_proj", "k_proj", "v_proj"], ops.Chunk(dim=0)),
        ("gate_and_up", ["gate_proj", "up_proj"], ops.Chunk(dim=1)),
        ("down_transposed", "down_proj", ops.Transpose()),
        ("o_permuted", "o_proj", ops.PermuteForRope()),
    ]
    converters = [ops.WeightConverter(source, target, [operation]) for source, target, operation in rules]
    conversion_mapping.register_checkpoint_conversion_mapping("Rearranged", converters, overwrite=True)
    model = Rearranged(tf.LlamaConfig(**TEXT)).eval()
    model.load_state_dict(make("llama").state_dict())
    return model


def make(kind):
    """No two of its tensors are alike."""
    torch.manual_seed(0)
    model = MODELS[kind]().eval()
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.normal_(std=0.2)
    return model


def on_meta(model_class, folder):
    with torch.device("meta"):
        return model_class(tf.AutoConfig.from_pretrained(folder))


def tensors_of(model):
    named = {**dict(model.named_buffers()), **model.state_dict()}
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in named.items()
    }


def assert_same(ours, theirs):
    ours, theirs = (each if isinstance(each, dict) else tensors_of(each) for each in (ours, theirs))
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def stored(folder):
    return {
        name: value for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()
    }


def assert_same_folder(ours, theirs):
    assert_same(stored(ours), stored(theirs))
    configs = [
        {file.name: json.loads(file.read_text()) for file in Path(folder).glob("*config.json")}
        for folder in (ours, theirs)
    ]
    for config in configs:  # peft writes a set.
        config.get("adapter_config.json", {}).get("target_modules", []).sort()
    assert configs[0] == configs[1]
