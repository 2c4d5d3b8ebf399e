"""Hugging Face folders in one process, against transformers' own loading and saving."""

import json
import shutil

import pytest
import torch
import transformers as tf
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

import parakit as pk
from tests.integrations.tiny import MODELS, assert_same, assert_same_folder, make, on_meta, stored


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model of a kind, and the folder that transformers has saved it to."""
    made = {}

    def get(kind):
        if kind not in made:
            made[kind] = make(kind), tmp_path_factory.mktemp(kind)
            made[kind][0].save_pretrained(made[kind][1])
        return made[kind]

    return get


def edited(folder, copy, change):
    shutil.copytree(folder, copy)
    save_file(change(stored(folder)), copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.mark.parametrize("kind", MODELS)
def test_load_into_a_meta_model_gives_what_from_pretrained_gives(saved, kind):
    model, folder = saved(kind)
    assert_same(pk.load(folder, on_meta(type(model), folder)), type(model).from_pretrained(folder))


@pytest.mark.parametrize("kind", MODELS)
def test_save_pretrained_writes_what_transformers_writes(saved, kind, tmp_path):
    pk.save_pretrained(tmp_path, make(kind))
    assert_same_folder(tmp_path, saved(kind)[1])


@pytest.mark.parametrize("kind", MODELS)
def test_convert_writes_what_transformers_writes(saved, kind, tmp_path):
    model = make(kind)
    pk.save(tmp_path / "one", {"model": model, "step": 3}, fsync=False)
    pk.convert(tmp_path / "one", tmp_path / "three", layout=pk.Layout(pk.Mesh(dp=3), "dp"), fsync=False)
    pk.convert(tmp_path / "three", tmp_path / "hub", format="huggingface", config=model.config, fsync=False)
    assert_same_folder(tmp_path / "hub", saved(kind)[1])


@pytest.mark.parametrize("wrap", [lambda m: {"model": m}, lambda m: {"a": {"b": m}}, torch.compile])
def test_the_folder_is_the_one_models_wherever_the_state_has_it(saved, wrap):
    model, folder = saved("mixtral")
    fresh = type(model)(model.config)
    pk.load(folder, wrap(fresh))
    assert_same(fresh, model)


def test_rename_takes_the_stored_names_to_a_model_inside_another(saved):
    model, folder = saved("mixtral")
    outer = torch.nn.ModuleDict({"lm": type(model)(model.config)})
    pk.load(folder, outer, rename={"": "lm."})
    assert_same(outer.lm, model)


def test_a_key_still_chooses_a_part_of_the_folder(saved):
    model, folder = saved("llama")
    base = tf.LlamaModel(model.config)
    pk.load(folder, {"model": base})
    assert_same(base, model.model)


def test_layers_that_the_model_lacks_are_an_error_under_any_key(saved):
    model, folder = saved("llama")
    shallow = type(model)(tf.AutoConfig.from_pretrained(folder, num_hidden_layers=1))
    with pytest.raises(pk.CheckpointError, match=r"unexpected: 'net.model.layers.1"):
        pk.load(folder, {"net": shallow})


def test_a_base_models_folder_fills_a_model_with_a_tied_head(saved, tmp_path):
    model, _ = saved("gpt2")
    model.transformer.save_pretrained(tmp_path)
    assert_same(pk.load(tmp_path, on_meta(type(model), tmp_path)), model)


def test_a_head_that_the_folder_lacks_is_all_that_is_missing(saved):
    model, folder = saved("bert")
    classifier = tf.BertForSequenceClassification(model.config)
    with pytest.raises(pk.CheckpointError, match=r"2 problems[^$]*missing: 'classifier.weight'"):
        pk.load(folder, classifier)
    with pytest.warns(UserWarning, match="classifier"):
        pk.load(folder, classifier, strict=False)
    assert_same(classifier.bert, model)


def test_gamma_beta_and_old_position_ids(saved, tmp_path):
    model, folder = saved("bert")

    def as_in_2018(tensors):
        names = (n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for n in tensors)
        return dict(zip(names, tensors.values(), strict=True)) | {"embeddings.position_ids": torch.arange(9)}

    old = edited(folder, tmp_path / "old", as_in_2018)
    loaded = pk.load(old, on_meta(type(model), old))
    assert_same(loaded, model)
    pk.save_pretrained(tmp_path / "ours", loaded)
    type(model).from_pretrained(old).save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_a_tensor_that_the_model_expects_to_be_missing_is_initialised(saved, tmp_path):
    model, folder = saved("llama")
    partial = edited(
        folder, tmp_path / "x", lambda all: {n: v for n, v in all.items() if n != "model.norm.weight"}
    )
    fresh = on_meta(type(model), partial)
    fresh._keys_to_ignore_on_load_missing = {r"model\.norm"}
    pk.load(partial, fresh)
    assert_same(fresh.state_dict(), model.state_dict() | {"model.norm.weight": torch.ones(16)})


@pytest.mark.parametrize("gone", ["experts.3.w1", "experts.3."])
def test_a_missing_expert_is_an_error(saved, tmp_path, gone):
    model, folder = saved("mixtral")
    partial = edited(folder, tmp_path / "x", lambda all: {n: v for n, v in all.items() if gone not in n})
    with pytest.raises(pk.CheckpointError, match=r"gate_up_proj[^$]*The state was not changed"):
        pk.load(partial, type(model)(model.config))


def test_experts_in_a_torch_save_file(saved, tmp_path):
    model, folder = saved("mixtral")
    transposed = {name: value.t().contiguous().t() for name, value in stored(folder).items()}
    torch.save(transposed, tmp_path / "pytorch_model.bin")
    assert_same(pk.load(tmp_path, type(model)(model.config)), model)


@pytest.mark.parametrize(("kind", "dtype"), [("t5", torch.float16), ("deepseek", torch.bfloat16)])
class TestTensorsThatStayFloat32:
    def test_load(self, saved, kind, dtype):
        model, folder = saved(kind)
        theirs = type(model).from_pretrained(folder, dtype=dtype)
        assert {value.dtype for value in theirs.state_dict().values()} == {dtype, torch.float32}
        ours = pk.load(folder, make(kind).to(dtype), cast=True)
        assert_same(ours.state_dict(), theirs.state_dict())

    def test_a_refused_load_leaves_their_dtype(self, saved, kind, dtype):
        ours = make(kind).to(dtype)
        with pytest.raises(pk.CheckpointError, match="cast=True"):
            pk.load(saved(kind)[1], ours)
        assert_same(ours, make(kind).to(dtype))

    def test_convert(self, saved, kind, dtype, tmp_path):
        model, folder = saved(kind)
        type(model).from_pretrained(folder, dtype=dtype).save_pretrained(tmp_path / "theirs")
        pk.save(tmp_path / "ckpt", {"model": model}, fsync=False)
        pk.convert(tmp_path / "ckpt", tmp_path / "ours", format="huggingface", config=folder, dtype=dtype)
        assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
        pk.convert(folder, tmp_path / "direct", format="huggingface", dtype=dtype)
        assert_same(stored(tmp_path / "direct"), stored(tmp_path / "theirs"))
        assert tf.AutoConfig.from_pretrained(tmp_path / "ours").dtype == dtype


def test_a_model_under_a_prefix_is_exported_without_it(saved, tmp_path):
    model, folder = saved("mixtral")
    pk.save(tmp_path / "ckpt", {"model": torch.nn.ModuleDict({"lm": model})}, fsync=False)
    pk.convert(tmp_path / "ckpt", tmp_path / "hub", format="huggingface", config=model)
    assert_same_folder(tmp_path / "hub", folder)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"num_hidden_layers": 3}, "layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "layers.1.* has no place"),
        ({"vocab_size": 50}, r"has the shape \(41, 16\), not \(50, 16\)"),
    ],
)
def test_an_export_that_does_not_fit_its_config_is_refused(tmp_path, change, problem):
    model = make("llama")
    model.config.update(change)
    pk.save(tmp_path / "ckpt", {"model": model}, fsync=False)
    with pytest.raises(pk.CheckpointError, match=problem):
        pk.convert(tmp_path / "ckpt", tmp_path / "hub", format="huggingface", config=model.config)
    with pytest.raises(pk.CheckpointError, match=problem):
        pk.save_pretrained(tmp_path / "hub", model)
    assert not (tmp_path / "hub").exists()
    pk.save_pretrained(tmp_path / "hub", model, strict=False)
    assert_same(stored(tmp_path / "hub"), model.state_dict())


def test_several_files_get_an_index_that_transformers_reads(saved, tmp_path):
    model, _ = saved("mixtral")
    pk.save_pretrained(tmp_path, model, max_shard_size="40KB", fsync=False)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_parameters"] == model.num_parameters()
    assert_same(type(model).from_pretrained(tmp_path), model)


def test_save_pretrained_replaces_weights_only_on_request(tmp_path):
    pk.save_pretrained(tmp_path, make("llama"))
    with pytest.raises(pk.CheckpointError, match="overwrite=True"):
        pk.save_pretrained(tmp_path, make("gpt2"))
    assert_same(tf.AutoModelForCausalLM.from_pretrained(tmp_path), make("llama"))
    pk.save_pretrained(tmp_path, make("gpt2"), overwrite=True)
    assert_same(tf.AutoModelForCausalLM.from_pretrained(tmp_path), make("gpt2"))


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (lambda: torch.nn.Linear(2, 2), "not a Linear"),
        (lambda: torch.nn.ModuleDict({"lm": make("llama")}), "Pass its 'lm'"),
        (lambda: make("llama").to("meta"), "meta device"),
    ],
)
def test_save_pretrained_refuses_what_is_no_model(tmp_path, model, problem):
    with pytest.raises(pk.CheckpointError, match=problem):
        pk.save_pretrained(tmp_path, model())


def test_the_plan_of_a_load_reads_each_expert_on_one_rank(saved):
    model, folder = saved("mixtral")
    specs = pk.ShardingPlan(pk.Mesh(dp=4), fully_shard="dp").specs(model)
    plan = pk.plan_load(pk.open_checkpoint(folder), {"model": specs})
    assert not plan.problems
    assert plan.bytes_read_per_rank().sum() == pk.open_checkpoint(folder).nbytes
    name = "model.model.layers.0.mlp.experts.gate_up_proj"
    reads = [read for read in plan.reads(1) if read.name == name]
    assert [read.source.offsets for read in reads] == [(e, row, 0) for row in (0, 24) for e in (3, 4, 5)]
    assert "dp=4" in repr(pk.explore(plan, tensor=name, rank=1))


def test_a_model_that_is_not_the_folders_has_problems_in_its_plan(saved):
    specs = pk.ShardingPlan(pk.Mesh(dp=4), fully_shard="dp").specs(make("llama"))
    assert pk.plan_load(pk.open_checkpoint(saved("mixtral")[1]), specs).problems


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model_class"),
    [("distilbert/distilgpt2", tf.GPT2LMHeadModel), ("google-t5/t5-small", tf.T5ForConditionalGeneration)],
)
def test_folders_from_the_hub(name, model_class):
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    assert_same(pk.load(folder, on_meta(model_class, folder)), model_class.from_pretrained(folder))
