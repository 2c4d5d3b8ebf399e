import dataclasses
import subprocess
import sys
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn

import parakit as pk
from tests.sharding import planted

TP, BOTH = pk.Mesh(tp=2), pk.Mesh(dp=2, tp=2)


def architecture(kind, auto_class=transformers.AutoModelForCausalLM, **options):
    config = transformers.AutoConfig.for_model(kind, **{"num_hidden_layers": 2, **options})
    with torch.device("meta"):
        return auto_class.from_config(config)


def kinds(plan):
    """The patterns without their leading wildcard, for Colwise and for Rowwise."""
    return [
        {pattern.removeprefix("*.") for pattern, style in plan.styles.items() if isinstance(style, kind)}
        for kind in (pk.Colwise, pk.Rowwise)
    ]


class Layers(nn.Module):
    def __init__(self, **widths):
        super().__init__()
        for name, (inputs, outputs) in widths.items():
            self.add_module(name, nn.Linear(inputs, outputs))

    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("kind", "columns", "rows"),
    [
        ("llama", "q_proj k_proj v_proj gate_proj up_proj lm_head", "o_proj down_proj embed_tokens"),
        ("phi3", "qkv_proj gate_up_proj lm_head", "o_proj down_proj embed_tokens"),
        ("gpt2", "c_attn c_fc lm_head", "c_proj wte"),
        ("opt", "q_proj k_proj v_proj fc1 lm_head", "out_proj fc2 embed_tokens"),
        ("bloom", "query_key_value dense_h_to_4h lm_head", "dense dense_4h_to_h word_embeddings"),
    ],
)
def test_transformers_models_are_split_as_megatron_would(kind, columns, rows):
    plan = pk.auto_plan(architecture(kind), BOTH)
    assert kinds(plan) == [set(columns.split()), set(rows.split())]
    assert not any(getattr(style, "gather", False) for style in plan.styles.values())


def test_a_pair_may_lie_in_two_modules():
    plan = pk.auto_plan(architecture("bert", transformers.AutoModel), TP)
    assert kinds(plan) == [
        {"query", "key", "value", "intermediate.dense"},
        {"output.dense", "word_embeddings"},
    ]


def test_a_declaration_wins_over_the_structure():
    model = architecture("llama")
    declared = {"model.layers.*.mlp.up_proj": "colwise_gather_output"}
    model.tp_plan, model.model.tp_plan = declared, {}
    styles = pk.auto_plan(model, TP).styles
    assert styles["*.up_proj"] == pk.Colwise("tp", gather=True)
    assert "*.down_proj" not in styles


@pytest.mark.parametrize(
    ("widths", "columns", "rows"),
    [
        ({"w1": (8, 20), "w2": (20, 8), "w3": (8, 20)}, "w1 w3", "w2"),
        ({"wq": (8, 8), "wk": (8, 4), "wv": (8, 4), "wo": (8, 8)}, "wq wk wv", "wo"),
        ({"proj": (8, 8), "qkv": (8, 24)}, "qkv", "proj"),
        ({"a": (8, 8), "b": (8, 8), "c": (8, 8), "d": (8, 8)}, "a b c", "d"),
        ({"qkv": (8, 24), "proj": (8, 8), "fc1": (8, 32), "fc2": (32, 8)}, "qkv fc1", "proj fc2"),
        ({"fc1": (6, 32), "fc2": (32, 16), "fc3": (16, 3)}, "fc1", "fc2"),
    ],
)
def test_pairs_are_found_in_a_plain_module(widths, columns, rows):
    assert kinds(pk.auto_plan(Layers(**widths), TP)) == [set(columns.split()), set(rows.split())]


def test_a_tie_is_kept_and_blocks_are_units():
    model = planted.Model()
    plan = pk.auto_plan(model, BOTH)
    specs = plan.specs(model)
    assert specs.ties == {"head.weight": "embed.weight"}
    assert specs["head.weight"].layout == pk.Layout(BOTH, ("tp", "dp"))
    assert [unit.name for unit in pk.find_units(model, plan.units).values()] == [
        "",
        *(f"blocks.{n}" for n in range(3)),
    ]


def test_experts_are_never_units():
    model = Layers()
    model.experts = nn.ModuleList(Layers(up=(4, 8), down=(8, 4)) for _ in range(2))
    assert pk.auto_plan(model, pk.Mesh(dp=2)).units is None


def test_it_says_what_it_left_whole_and_why():
    model = architecture("llama", hidden_size=576, num_attention_heads=9, num_key_value_heads=3)
    with pytest.warns(UserWarning, match="9 heads"):
        plan = pk.auto_plan(model, TP)
    assert kinds(plan) == [{"gate_proj", "up_proj", "lm_head"}, {"down_proj", "embed_tokens"}]
    assert "self_attn.q_proj" in str(plan)
    assert "9 % 2 != 0" in str(plan)


def test_a_mixer_that_reads_its_layers_weights_stays_whole():
    assert kinds(pk.auto_plan(architecture("mamba"), TP)) == [{"lm_head"}, {"embeddings"}]


def test_stacked_experts_are_mentioned():
    assert "experts.gate_up_proj" in str(pk.auto_plan(architecture("mixtral"), TP))


def test_a_model_with_nothing_to_split_gets_a_warning():
    with pytest.warns(UserWarning, match="Nothing is split along 'tp'"):
        pk.auto_plan(nn.Conv1d(2, 2, 1), TP)


def test_a_lora_model_gets_the_base_models_plan():
    base = pk.auto_plan(architecture("llama"), BOTH)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Left")
        assert pk.auto_plan(peft.get_peft_model(architecture("llama"), peft.LoraConfig()), BOTH) == base


def test_parameters_of_another_dtype_leave_their_unit():
    model = planted.Model().bfloat16()
    model.blocks[1].norm1.float()
    specs = pk.auto_plan(model, pk.Mesh(dp=2)).specs(model)
    assert specs["blocks.1.norm1.weight"] == pk.TensorSpec((32,), "float32", pk.Layout(pk.Mesh(dp=2), "dp"))


@pytest.mark.parametrize(
    ("mesh", "options", "axes"),
    [
        (pk.Mesh(rep=2, dp=2), {}, ("rep", "dp")),
        (pk.Mesh(node=2, gpu=2), {"rep": "node", "dp": "gpu"}, ("node", "gpu")),
        (pk.Mesh(dp=2), {"replicate": "dp"}, ("dp", None)),
        (pk.Mesh(data=2, pp=1), {"fully_shard": "data"}, (None, "data")),
    ],
)
def test_axes_take_their_roles(mesh, options, axes):
    plan = pk.auto_plan(planted.Model(), mesh, **options)
    assert (plan.replicate, plan.fully_shard, dict(plan.styles)) == (*axes, {})


def test_the_users_options_and_styles_win():
    styles = {"*.mlp.up": pk.Colwise("tp", gather=True)}
    plan = pk.auto_plan(planted.Model(), BOTH, styles=styles, units=500, param_dtype=torch.bfloat16)
    assert kinds(plan) == [{"q", "k", "v", "mlp.up", "head"}, {"o", "embed"}]
    assert (plan.units, plan.param_dtype) == (500, torch.bfloat16)
    assert dataclasses.replace(plan, param_dtype=None).styles == plan.styles


@pytest.mark.parametrize(
    ("mesh", "options", "words"),
    [
        (pk.Mesh(data=2), {}, "dp='data'"),
        (TP, {"dp": "x"}, "no axis 'x'"),
        (TP, {"dp": "tp", "tp": "tp"}, "cannot have the roles dp and tp"),
        (TP, {"unit": 3}, "no option 'unit'"),
        (TP, {"styles": {"nothing": pk.Colwise("tp")}}, "matches no module"),
        (2, {}, "pk.Mesh"),
    ],
)
def test_bad_input_is_refused(mesh, options, words):
    with pytest.raises(pk.ShardingError, match=words):
        pk.auto_plan(planted.Model(), mesh, **options)


@pytest.mark.slow
def test_a_plain_model_needs_no_transformers():
    code = (
        "import sys, torch, parakit as pk; pk.auto_plan(torch.nn.Linear(2, 2), pk.Mesh(dp=2)); "
        "sys.exit('transformers' in sys.modules or 'peft' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
