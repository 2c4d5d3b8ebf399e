"""Hugging Face models, as they come."""

import warnings
from functools import partial

import pytest
import torch

import parakit as pk
from tests.sharding.oracle import Twins, each, no_fallback, tokens

COLUMN, ROW = pk.Colwise("tp"), pk.Rowwise("tp")
LLAMA_STYLES = {
    **{f"*.{name}_proj": COLUMN for name in ("q", "k", "v", "gate", "up")},
    **{f"*.{name}_proj": ROW for name in ("o", "down")},
}
GPT2_STYLES = {"*.c_attn": COLUMN, "*.c_fc": COLUMN, "*.c_proj": ROW}
GRID = pk.Mesh(dp=2, tp=2)


def llama(family="Llama", **options):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 19, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        **{**sizes, "head_dim": 4, **options},
        vocab_size=23,
        num_hidden_layers=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    return getattr(transformers, f"{family}ForCausalLM")(config)


def gpt2():
    import transformers

    sizes = {"n_embd": 16, "n_head": 4, "n_inner": 19, "n_layer": 2, "n_positions": 8, "vocab_size": 23}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    )


def logits(model, x):
    return model(x).logits


def is_layer(module):
    return type(module).__name__.endswith(("DecoderLayer", "Block"))


def check_training(build, styles, **options):
    plan = pk.ShardingPlan(GRID, styles, fully_shard="dp", units=is_layer, **options)
    # Llama's norms round to float32 whatever the model's dtype.
    return Twins(build, plan, tokens, tolerance=1e-9 if build is gpt2 else 1e-5).train(call=logits)


def check_generation():
    twins = check_training(llama, LLAMA_STYLES)
    generate = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 4, "min_new_tokens": 4}
    assert torch.equal(twins.model.generate(**generate), twins.oracle.generate(**generate))


def check_its_own_checkpointing(reentrant):
    def build():
        model = llama("Qwen3", use_cache=False)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Renamed within version 5.
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    check_training(build, LLAMA_STYLES)


def check_meta(build, styles, path):
    plan = pk.ShardingPlan(GRID, styles, fully_shard="dp", units=is_layer)
    torch.manual_seed(0)
    plain, batch = build(), torch.tensor([[3, 4, 5]])
    pk.save(path, {"model": plain})
    with torch.device("meta"):
        loaded, fresh = build(), build()
    pk.load(path, {"model": pk.shard(loaded, plan)})
    torch.testing.assert_close(logits(loaded, batch), logits(plain, batch))

    pk.shard(fresh, plan, init=True)
    assert logits(fresh, batch).isfinite().all()
    for (name, found), expected in zip(pk.full_parameters(fresh).items(), plain.parameters(), strict=True):
        assert found.std().item() == pytest.approx(expected.std().item(), rel=0.3), name


def check_heads():
    with torch.device("meta"):
        model = llama(hidden_size=36, num_attention_heads=9, num_key_value_heads=3)
    with pytest.raises(pk.ShardingError) as error:
        pk.ShardingPlan(GRID, LLAMA_STYLES).specs(model)
    assert str(error.value) == (
        "Cannot split 'model.layers.0.self_attn' over tp=2: it has 9 heads, and 9 % 2 != 0. Use tp=3, or "
        "leave attention out of the plan."
    )
    with pytest.raises(pk.ShardingError, match="it has 2 key-value heads, and 2 % 4"):
        pk.ShardingPlan(pk.Mesh(tp=4), LLAMA_STYLES).specs(llama())
    with pytest.raises(pk.ShardingError, match="it has 4 heads, and 4 % 3"):
        pk.ShardingPlan(pk.Mesh(tp=3), GPT2_STYLES).specs(gpt2())


def test_transformers(run_ranks, tmp_path):
    """In one launch, since each rank takes seconds to import transformers."""

    def cases():
        vocabulary = {**LLAMA_STYLES, "*.embed_tokens": ROW, "lm_head": COLUMN}
        with no_fallback():
            each(
                {
                    "Llama, and generate": check_generation,
                    "a split vocabulary": partial(check_training, llama, vocabulary),
                    "a batch on every rank": partial(check_training, llama, LLAMA_STYLES, batch=("dp", "tp")),
                    "Conv1D and fused QKV": partial(check_training, gpt2, GPT2_STYLES),
                    "norms on heads, recomputed": partial(check_its_own_checkpointing, False),
                    "norms on heads, recomputed reentrantly": partial(check_its_own_checkpointing, True),
                    "recomputed by the plan": partial(
                        check_training, llama, LLAMA_STYLES, recompute=is_layer
                    ),
                    "Llama from meta": partial(check_meta, llama, LLAMA_STYLES, tmp_path / "llama"),
                    "GPT-2 from meta": partial(check_meta, gpt2, GPT2_STYLES, tmp_path / "gpt2"),
                    "heads": check_heads,
                }
            )

    run_ranks(4, cases, timeout=280)
