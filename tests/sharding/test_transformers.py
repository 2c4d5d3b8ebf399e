"""Hugging Face models, as they come."""

import warnings
from functools import partial

import pytest
import torch

import parakit as pk
from parakit.tensors.groups import process_group
from tests.sharding.oracle import Twins, Wiretap, each, no_fallback, tokens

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


def tapped(model, call):
    ids = torch.arange(14).view(2, 7)
    with Wiretap() as tap:
        call(model, ids).sum().backward()
    group = process_group(GRID, "tp").group_name
    return [(kind, size) for kind, name, size in tap.calls if name == group]


def own_loss(model, x):
    return model(x, labels=x.masked_fill(x % 5 == 0, -100)).loss.view(1)


def check_split_vocabulary():
    styles = {**LLAMA_STYLES, "*.embed_tokens": ROW, "lm_head": pk.Colwise("tp", keep_split=True)}
    plan = pk.ShardingPlan(GRID, styles, fully_shard="dp", units=is_layer)
    twins = Twins(llama, plan, tokens, tolerance=1e-5).train(2, call=own_loss)
    calls = tapped(twins.model, own_loss)
    assert {kind for kind, _ in calls} == {"all_reduce"}
    # Four for each layer, the lookup, and the head's input gradient. The rest is a number for each token.
    assert [size for _, size in calls if size > 14 * 4] == [14 * 16 * 8] * 10
    generate = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 3, "min_new_tokens": 3}
    assert torch.equal(twins.model.generate(**generate), twins.oracle.generate(**generate))


def lora(build=llama, **options):
    import peft

    options = {"target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(build(), peft.LoraConfig(r=2, **options))


def check_lora():
    plan = pk.ShardingPlan(GRID, LLAMA_STYLES, fully_shard="dp", units=is_layer)
    model = Twins(lora, plan, tokens, tolerance=1e-5).train(2, call=logits).model
    calls = tapped(model, logits)
    assert {kind for kind, _ in calls} == {"all_reduce"}
    # The base model's, less the gradient of the frozen embedding; and one of the adapter's rank for each.
    assert sorted(size for _, size in calls) == [14 * 2 * 8] * 14 + [14 * 16 * 8] * 7

    on_base_layers = {f"{pattern}.base_layer": style for pattern, style in LLAMA_STYLES.items()}
    assert pk.ShardingPlan(GRID, on_base_layers).resolve(lora()) == pk.ShardingPlan(
        GRID, LLAMA_STYLES
    ).resolve(lora())
    specs = pk.ShardingPlan(GRID, {"model.layers.0.mlp.*": COLUMN}).specs(lora())
    assert {
        name.partition("up_proj.")[2] for name in specs if "up_proj" in name and specs[name].layout.dims
    } == {
        "base_layer.weight",
        "lora_B.default.weight",
    }
    with pytest.raises(pk.ShardingError, match=r"Dora.*only plain LoRA"):
        plan.specs(lora(use_dora=True))


def check_fused_lora():
    plan = pk.ShardingPlan(GRID, GPT2_STYLES, batch="dp")
    Twins(partial(lora, gpt2, fan_in_fan_out=True), plan, tokens).train(2, call=logits)


def check_inference_first():
    twins = Twins(
        llama, pk.ShardingPlan(GRID, LLAMA_STYLES, fully_shard="dp", units=is_layer), tokens, tolerance=1e-5
    )
    with torch.inference_mode():
        ids = torch.tensor([[3, 4, 5]])
        torch.testing.assert_close(logits(twins.model, ids), logits(twins.oracle, ids))
    twins.train(2, call=logits)


def check_compiled_blocks():
    plan = pk.ShardingPlan(GRID, LLAMA_STYLES, fully_shard="dp", units=is_layer)
    twins = Twins(llama, plan, lambda index, _: torch.arange(10).view(2, 5) + index, tolerance=1e-5)
    twins.model.model.layers[1].compile(backend="aot_eager", fullgraph=True)
    twins.train(2, call=logits)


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
                    "its own loss on split logits": check_split_vocabulary,
                    "LoRA": check_lora,
                    "LoRA on fused layers": check_fused_lora,
                    "inference mode first": check_inference_first,
                    "compiled blocks": check_compiled_blocks,
                    "heads": check_heads,
                }
            )

    run_ranks(4, cases, timeout=280)
