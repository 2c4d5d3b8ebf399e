"""Hugging Face folders on two ranks, against transformers and peft in one process."""

import traceback
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import save_file

import parakit as pk
from tests.checkpoint.foreign.support import count_reads
from tests.integrations.tiny import (
    TOKENS,
    assert_same,
    assert_same_folder,
    make,
    on_meta,
    rearranged,
    stored,
    tensors_of,
)

DP, TP = pk.Mesh(dp=2), pk.Mesh(tp=2)
KINDS = ["llama", "tied", "mixtral", "deepseek", "gpt_neox", "t5", "bert", "vit", "llava"]
CASES = {}


def case(*arguments):
    """Registers a function of the folder of all models and one of its own, to be run on the ranks."""

    def register(function):
        for values in arguments or [()]:
            CASES["-".join([function.__name__, *map(str, values)]).replace(" ", "")] = function, values
        return function

    return register


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options)


def on_rank_0(work):
    if dist.get_rank() == 0:
        work()
    dist.barrier()


@case(*((kind, DP) for kind in KINDS), ("tied", TP), ("mixtral", TP), ("gpt_neox", TP))
def round_trip(root, own, kind, mesh):
    model = pk.from_pretrained(root / kind, mesh)
    theirs = getattr(tf, model.config.architectures[0]).from_pretrained(root / kind)
    assert any(hasattr(parameter, "to_local") for parameter in model.parameters())
    assert not model.training
    assert_same(model, theirs)
    pk.save_pretrained(own / "ours", model, fsync=False)
    on_rank_0(lambda: theirs.save_pretrained(own / "theirs"))
    assert_same_folder(own / "ours", own / "theirs")


@case(("deepseek", torch.bfloat16), ("t5", torch.float16))
def a_cast_keeps_what_must_stay_float32(root, own, kind, dtype):
    model = pk.from_pretrained(root / kind, DP, dtype)
    assert_same(model, type(make(kind)).from_pretrained(root / kind, dtype=dtype))


@case()
def a_rank_reads_only_its_experts(root, own):
    model = pk.shard(on_meta(tf.MixtralForCausalLM, root / "mixtral"), pk.ShardingPlan(DP, fully_shard="dp"))
    checkpoint = pk.open_checkpoint(root / "mixtral")
    with pytest.MonkeyPatch.context() as patch:
        reads = count_reads(patch)
        pk.load(checkpoint, model)
    assert sum(reads) == sum(parameter.to_local().nbytes for parameter in model.parameters())
    assert_same(model, make("mixtral"))


@case()
def a_chosen_class_gets_a_new_head(root, own):
    torch.manual_seed(dist.get_rank())
    with pytest.warns(UserWarning, match="no values for 'classifier.weight', 'classifier.bias'"):
        model = pk.from_pretrained(
            root / "bert", DP, model_class=tf.AutoModelForSequenceClassification, num_labels=50
        )
    assert_same(model.bert, make("bert"))
    head = tensors_of(model.classifier)
    assert head["weight"].shape == (50, 16)
    assert head["weight"].std() == pytest.approx(0.02, rel=0.15)
    assert not head["bias"].any()
    assert model(TOKENS).logits.isfinite().all()


@case()
def a_name_on_the_hub(root, own):
    model = pk.from_pretrained("google-t5/t5-small", DP)
    theirs = tf.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    assert_same(model, theirs)
    assert model.generation_config == theirs.generation_config


@case()
def a_head_of_another_size(root, own):
    with pytest.raises(pk.CheckpointError, match="ignore_mismatched_sizes=True"):
        pk.from_pretrained(root / "vit", DP, num_labels=5)
    model = pk.from_pretrained(root / "vit", DP, num_labels=5, ignore_mismatched_sizes=True)
    assert model.classifier.weight.shape == (5, 16)
    assert_same(model.vit, make("vit").vit)


@case()
def a_plan_or_a_function_that_makes_one(root, own):
    plan = pk.ShardingPlan(DP, fully_shard="dp")
    for given in (plan, lambda model: pk.auto_plan(model, DP)):
        model = pk.from_pretrained(root / "llama", given, attn_implementation="eager")
        assert model.config._attn_implementation == "eager"
        torch.testing.assert_close(model(TOKENS).logits, make("llama")(TOKENS).logits)


@case()
def tied_names_with_different_values_come_apart(root, own):
    def write():
        make("tied").save_pretrained(own)
        save_file(stored(root / "llama"), own / "model.safetensors", {"format": "pt"})

    on_rank_0(write)
    assert_same(pk.from_pretrained(own, DP), tf.LlamaForCausalLM.from_pretrained(own))


@case()
def a_variant_and_a_generation_config(root, own):
    def write():
        make("llama").save_pretrained(own)
        model = make("llama").half()
        model.generation_config.max_new_tokens = 17
        model.save_pretrained(own, variant="fp16", max_shard_size="8KB")

    on_rank_0(write)
    model = pk.from_pretrained(own, DP, variant="fp16")
    assert_same(model, tf.LlamaForCausalLM.from_pretrained(own, variant="fp16"))
    assert model.generation_config.max_new_tokens == 17
    with pytest.raises(pk.CheckpointError, match=r"model\.bf16\.safetensors"):
        pk.from_pretrained(own, DP, variant="bf16")


@case()
def an_error_on_one_rank_is_raised_on_both(root, own):
    broken = own if dist.get_rank() else root / "llama"
    on_rank_0(lambda: (own / "model.safetensors").write_bytes(b"nonsense" * 9))
    with pytest.raises(pk.CheckpointError, match="On rank 1"):
        pk.from_pretrained(broken, DP)
    model = pk.from_pretrained(root / "llama", DP)
    with pytest.raises(pk.CheckpointError, match="On rank 1"):
        pk.load(broken, model)
    with pytest.raises(pk.CheckpointError, match="overwrite=True"):
        pk.save_pretrained(own, model)


@case()
def one_rank_alone(root, own):
    sharded = pk.from_pretrained(root / "llama", DP)
    with pytest.raises(pk.CheckpointError, match="the group lacks some of those ranks"):
        pk.save_pretrained(own, sharded, group="self")
    if dist.get_rank() == 1:
        model = pk.from_pretrained(root / "mixtral", pk.Mesh(dp=1).with_ranks([1]), group="self")
        pk.save_pretrained(own, model, group="self")
        assert_same(stored(own), stored(root / "mixtral"))


@case((False,), (True,))
def conversions_that_transpose_cut_and_permute(root, own, share_reads):
    model = rearranged()
    on_rank_0(lambda: model.save_pretrained(own / "theirs"))
    assert "model.layers.0.self_attn.qkv_proj.weight" in stored(own / "theirs")
    for mesh in (DP, TP):
        sharded = on_meta(type(model), own / "theirs")
        pk.load(own / "theirs", pk.shard(sharded, pk.auto_plan(sharded, mesh)), share_reads=share_reads)
        assert_same(sharded, model)
        pk.save_pretrained(own / "ours", sharded, fsync=False, overwrite=True)
        assert_same_folder(own / "ours", own / "theirs")


def adapted(root, **options):
    """The peft model that the ranks' should equal. Its adapter is not zero."""
    torch.manual_seed(1)
    model = peft.get_peft_model(tf.LlamaForCausalLM.from_pretrained(root / "llama"), lora(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.2)
    return model.eval()


@case(("llama",), ("tied",))
def a_new_adapter_starts_as_in_one_process(root, own, kind):
    config = lora(modules_to_save=["lm_head"])
    model = pk.from_pretrained(root / kind, DP, adapter=config)
    ours = tensors_of(model)
    theirs = peft.get_peft_model(make(kind), config)
    assert_same(
        *({n: v for n, v in each.items() if "lora_A" not in n} for each in (ours, tensors_of(theirs)))
    )
    assert all(0 < value.abs().max() <= 0.25 for name, value in ours.items() if "lora_A" in name)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in theirs.parameters()]


@case(("use_dora", True), ("init_lora_weights", "olora"))
def an_adapter_that_starts_from_the_weights_is_refused(root, own, option, value):
    with pytest.raises(pk.CheckpointError, match="no rank has whole"):
        pk.from_pretrained(root / "llama", DP, adapter=lora(**{option: value}))


@case(({}, DP), ({"modules_to_save": ["lm_head"]}, DP), ({"use_dora": True}, DP), ({}, TP))
def a_saved_adapter_loads_exports_and_merges(root, own, options, mesh):
    theirs = adapted(root, **options)
    on_rank_0(lambda: theirs.save_pretrained(own / "theirs"))
    model = pk.from_pretrained(root / "llama", mesh, adapter=own / "theirs")
    assert_same(model, theirs)
    pk.save_pretrained(own / "ours", model, fsync=False)
    assert_same_folder(own / "ours", own / "theirs")
    pk.save_pretrained(own / "merged", model, merge=True, fsync=False)
    assert_same(model, theirs)
    assert_same(tf.LlamaForCausalLM.from_pretrained(own / "merged"), theirs.merge_and_unload())


@case()
def base_weights_load_into_a_meta_peft_model(root, own):
    with torch.device("meta"):
        model = peft.get_peft_model(
            on_meta(tf.MixtralForCausalLM, root / "mixtral"), peft.LoraConfig(target_modules=["q_proj"])
        )
    pk.shard(model, pk.auto_plan(model, DP), init=True)
    before = {name: value for name, value in tensors_of(model).items() if "lora_" in name}
    pk.load(root / "mixtral", {"model": model})
    base = {
        f"base_model.model.{n}".replace("q_proj.", "q_proj.base_layer."): v
        for n, v in tensors_of(make("mixtral")).items()
    }
    assert_same(tensors_of(model), base | before)


@case((DP, pk.Mesh(rep=2)), (TP, DP))
def what_trains_resumes_on_another_mesh(root, own, first, second):
    def start(mesh, seed):
        torch.manual_seed(seed)
        model = pk.from_pretrained(root / "llama", mesh, adapter=lora())
        optim = torch.optim.AdamW(model.parameters(), lr=0.01)
        return model, optim, {"model": pk.trainable(model), "optim": optim}

    def step(model, optim):
        model(TOKENS, labels=TOKENS).loss.backward()
        optim.step()
        optim.zero_grad()

    model, optim, state = start(first, 0)
    step(model, optim)
    pk.save(own / "ckpt", state, fsync=False)
    assert all("lora_" in name for name in pk.open_checkpoint(own / "ckpt").tensors)
    resumed, its_optim, state = start(second, 1)
    pk.load(own / "ckpt", state)
    step(model, optim)
    step(resumed, its_optim)
    torch.testing.assert_close(tensors_of(resumed), tensors_of(model))


def run_cases(root, names):
    failures = {}
    warnings.simplefilter("ignore")
    for number, name in enumerate(names):
        function, values = CASES[name]
        (root / str(number)).mkdir(exist_ok=True)
        try:
            function(root, root / str(number), *values)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(request, run_ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("pretrained")
    for kind in KINDS:
        make(kind).save_pretrained(root / kind)
    chosen = [item.callspec.params["name"] for item in request.session.items if item.path == request.path]
    return run_ranks(2, run_cases, root, chosen, timeout=280)


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(failures, name):
    for on_rank in failures:
        assert name not in on_rank, on_rank[name]
