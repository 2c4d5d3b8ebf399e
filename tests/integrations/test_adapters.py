"""`pk.trainable` and adapter folders in one process, against peft."""

import peft
import pytest
import torch
import transformers as tf
from torch import nn

import parakit as pk
from tests.integrations.tiny import TOKENS, assert_same, assert_same_folder, make, stored

OPTIONS = {
    "plain": {},
    "dora": {"use_dora": True},
    "copies": {"modules_to_save": ["lm_head"]},
    "ranks": {"rank_pattern": {"q_proj": 4}, "use_rslora": True},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "biases": {"kind": "gpt_neox", "target_modules": ["dense"], "bias": "lora_only"},
    "conv1d": {"kind": "gpt2", "target_modules": ["c_attn"], "fan_in_fan_out": True},
    "tied head": {"kind": "tied", "target_modules": ["lm_head"]},
    "experts": {
        "kind": "mixtral",
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    },
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted(kind="llama", seed=1, **options):
    config = peft.LoraConfig(
        **{"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    )
    model = peft.get_peft_model(make(kind), config).eval()
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.2)
    return model


@pytest.fixture(params=OPTIONS)
def options(request):
    return OPTIONS[request.param]


def test_an_adapters_folder_is_pefts(tmp_path, options):
    model = adapted(**options)
    pk.save_pretrained(tmp_path / "ours", model, fsync=False)
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    assert_same(pk.load(tmp_path / "theirs", adapted(seed=2, **options)), model)


@pytest.mark.parametrize("given", [lambda model: model, lambda model: model.peft_config["default"]])
def test_peft_opens_a_converted_checkpoint(tmp_path, options, given):
    model = adapted(**options)
    pk.save(tmp_path / "ckpt", {"model": pk.trainable(model), "step": 1}, fsync=False)
    pk.convert(tmp_path / "ckpt", tmp_path / "hub", format="huggingface", config=given(model), fsync=False)
    loaded = peft.PeftModel.from_pretrained(make(options.get("kind", "llama")), tmp_path / "hub")
    assert_same(loaded, model)


def test_a_merged_folder_computes_what_the_peft_model_does(tmp_path, options):
    model = adapted(**options)
    pk.save_pretrained(tmp_path, model, merge=True, fsync=False)
    assert_same(model, adapted(**options))
    merged = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits)


def test_only_the_adapter_of_a_whole_peft_model_is_exported(tmp_path):
    model = adapted()
    model.save_pretrained(tmp_path / "theirs")
    pk.save(tmp_path / "ckpt", {"model": model}, fsync=False)
    pk.convert(tmp_path / "ckpt", tmp_path / "ours", format="huggingface", config=tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (lambda: None, "Pass its LoraConfig"),
        (lambda: make("llama").config, "Pass its LoraConfig"),
        (lambda: peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]), "has rank 2"),
        (lambda: peft.LoraConfig(r=2, target_modules=["q_proj"]), "v_proj' has an adapter"),
        (lambda: peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], use_dora=True), "use_dora"),
        (lambda: adapted(target_modules=["q_proj", "v_proj", "k_proj"]), "k_proj.* is missing"),
        (lambda: adapted(target_modules=["q_proj"]), "v_proj.* has no place"),
        (lambda: adapted(r=4), "has the shape"),
    ],
)
def test_an_adapter_needs_its_own_config(tmp_path, config, problem):
    pk.save(tmp_path / "ckpt", {"model": pk.trainable(adapted())}, fsync=False)
    with pytest.raises(pk.CheckpointError, match=problem):
        pk.convert(tmp_path / "ckpt", tmp_path / "hub", format="huggingface", config=config())


def test_an_adapter_and_a_model_never_replace_each_other(tmp_path):
    pk.save_pretrained(tmp_path, adapted(), merge=True)
    before = stored(tmp_path)
    with pytest.raises(pk.CheckpointError, match="of another checkpoint"):
        pk.save_pretrained(tmp_path, adapted(), overwrite=True)
    assert_same(stored(tmp_path), before)


def test_an_adapters_folder_needs_a_model_with_an_adapter(tmp_path):
    adapted().save_pretrained(tmp_path)
    with pytest.raises(pk.CheckpointError, match="holds a peft adapter"):
        pk.load(tmp_path, make("llama"))


def test_a_rename_to_pefts_names_still_works(tmp_path):
    make("llama").save_pretrained(tmp_path)
    model = adapted()
    model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.weight.data.zero_()

    def rename(name):
        return "base_model.model." + name.replace("q_proj.", "q_proj.base_layer.").replace(
            "v_proj.", "v_proj.base_layer."
        )

    with pytest.warns(UserWarning, match="lora_A"):
        pk.load(tmp_path, model, rename=rename, strict=False)
    assert_same(model, adapted())


def partly_frozen(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2)
    )


def test_trainable_loads_what_trains_and_the_statistics_and_nothing_else(tmp_path):
    saved, loaded = partly_frozen(0), partly_frozen(1)
    saved(torch.randn(5, 4))
    pk.save(tmp_path, {"model": pk.trainable(torch.nn.DataParallel(saved))})
    pk.load(tmp_path, {"model": pk.trainable(loaded)})
    assert_same(loaded[1:], saved[1:])
    assert_same(loaded[0], partly_frozen(1)[0])


def test_trainable_can_leave_the_buffers_out():
    assert list(pk.trainable(partly_frozen(0), buffers=False).state_dict()) == ["2.weight", "2.bias"]


def test_trainable_notices_that_more_trains_than_was_saved(tmp_path):
    pk.save(tmp_path, {"model": pk.trainable(partly_frozen(0))})
    with pytest.raises(pk.CheckpointError, match=r"missing: 'model\.0\.weight'"):
        pk.load(tmp_path, {"model": pk.trainable(partly_frozen(0).requires_grad_())})


def test_trainable_refuses_a_model_of_which_nothing_trains():
    with pytest.raises(pk.CheckpointError, match="No parameter"):
        pk.trainable(partly_frozen(0).requires_grad_(False))


def test_base_weights_reach_a_trainable_copy_of_a_tied_head(tmp_path):
    make("tied").save_pretrained(tmp_path)
    model = pk.load(tmp_path, adapted("tied", modules_to_save=["lm_head"]))
    assert torch.equal(model.lm_head.modules_to_save.default.weight, make("tied").lm_head.weight)
