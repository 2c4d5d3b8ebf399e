"""What plans predict, and the plans that are refused."""

import copy
import dataclasses
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parakit as pk
from parakit.tensors.compat.fsdp import TAKES_ANY_RANK_ORDER
from tests.sharding.models import MLP, Attention, Block, Decoder, megatron

GRID = pk.Mesh(dp=2, tp=2)
COLUMN, ROW = pk.Colwise("tp"), pk.Rowwise("tp")
on_grid = partial(pk.ShardingPlan, GRID)


def test_specs_need_no_processes_and_no_values():
    with torch.device("meta"):
        model = Decoder()
        model.norm = nn.BatchNorm1d(4).requires_grad_(False)
    specs = on_grid(megatron(), fully_shard="dp", units={Block}).specs(model)
    assert list(specs) == list(model.state_dict())
    assert {
        name: specs[f"layers.1.{name}"].layout.dims
        for name in dict(model.layers[1].mlp.named_parameters("mlp"))
    } == {
        "mlp.up.weight": (("tp", "dp"),),
        "mlp.up.bias": (("tp", "dp"),),
        "mlp.down.weight": (("dp",), ("tp",)),
        "mlp.down.bias": (("dp",),),
    }
    assert specs["layers.0.gain"].layout == specs["norm.running_mean"].layout == pk.Layout(GRID)
    assert specs.ties == {"head.weight": "embed.weight"}
    assert specs.frozen == {"norm.weight", "norm.bias"}
    assert specs.buffers == {"norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.up", {"up", "0.up", "1.0.up"}),
        ("up", {"up"}),
        ("1.*", {"1.0.up", "1.0.down"}),
        ("0.*p", {"0.up"}),
    ],
)
def test_patterns(pattern, expected):
    model = nn.ModuleDict(
        {"0": MLP(), "1": nn.Sequential(MLP()), "up": nn.Linear(2, 2), "setup": nn.Linear(2, 2)}
    )
    specs = on_grid({pattern: ROW}).specs(model)
    assert {name.removesuffix(".weight") for name, spec in specs.items() if spec.layout.dims} == expected


def test_a_plan_is_a_plain_value():
    plan = on_grid({"*.up": COLUMN}, fully_shard="dp", units={Block, MLP}, grad_reduce="sum")
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert repr(plan) == (
        "ShardingPlan(Mesh(dp=2, tp=2), {'*.up': Colwise('tp')}, fully_shard='dp', units={Block, MLP}, "
        "grad_reduce='sum')"
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pk.ShardingPlan({"tp": 2}), "starts with a parakit Mesh"),
        (lambda: on_grid({"up": pk.Colwise("model")}), "no axis 'model'. Its axes are: 'dp', 'tp'"),
        (lambda: on_grid(fully_shard="data"), "no axis 'data'"),
        (lambda: on_grid(batch=("dp", "x")), "no axis 'x'"),
        (lambda: on_grid(fully_shard=True), "one axis, as in fully_shard='dp'"),
        (lambda: on_grid(fully_shard="dp", replicate="dp"), "cannot both"),
        (lambda: on_grid(grad_reduce="avg"), "'mean' or 'sum'"),
        (lambda: on_grid({"up": "colwise"}), "must be pk.Colwise"),
        (lambda: on_grid({"up": pk.Colwise}), "must be pk.Colwise"),
        (lambda: on_grid({MLP: COLUMN}), "names or patterns"),
        (lambda: on_grid([COLUMN]), "is a dict"),
        (lambda: on_grid({"t": pk.Tablewise(4)}), "rank 4.*ranks 0–3"),
        (lambda: on_grid({"w": pk.Layout(pk.Mesh(tp=2), "tp")}), "on the plan's mesh"),
        (lambda: on_grid(outputs={"up": "tp"}), "needs a Layout"),
        (lambda: on_grid(local_outputs=["up"]), "local_outputs names 'up'"),
        (lambda: on_grid(units={"Block"}), "module classes.*'Block'"),
        (lambda: on_grid(units=[MLP()]), "an instance of MLP"),
        (lambda: on_grid(param_dtype=torch.bfloat16), "autocast"),
        (lambda: on_grid(fully_shard="dp", param_dtype="bfloat16"), "float dtype"),
        (lambda: pk.Colwise(0), "name of one mesh axis"),
        (lambda: pk.Colwise("tp", gather=True, local=True), "both gather=True and local=True"),
        (lambda: pk.Tablewise("tp"), "a rank's number"),
        (lambda: pk.shard(MLP(), on_grid()), "no process group"),
        (lambda: pk.shard(on_grid(), MLP()), "a model and then"),
    ],
)
def test_plans_that_fit_no_model(make, message):
    with pytest.raises(pk.ShardingError, match=message):
        make()


class Adapted(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def half_double():
    model = MLP()
    model.up.double()
    return model


def in_one_memory():
    model = MLP(4, 4, 4)
    model.down.weight.data = model.up.weight.data
    return model


def around(make, *args, **options):
    return lambda: nn.Sequential(make(*args, **options))


MISFITS = [
    (Decoder, on_grid({"*.upp": COLUMN}), r"'\*\.upp' matches no module.*names are: 'layers\.\*\.mlp\.up'"),
    (Decoder, on_grid({"*.wieght": pk.Layout(GRID)}), "matches no parameter"),
    (Decoder, on_grid(outputs={"layers": pk.Layout(GRID)}), "no module with a forward"),
    (Decoder, on_grid({"*.norm": COLUMN}), "'layers.0.norm': it is a LayerNorm"),
    (Decoder, on_grid({"*.up": COLUMN, "layers.0.mlp.*": ROW}), "Narrow one"),
    (Decoder, on_grid({"head": COLUMN}), r"'embed\.weight' and 'head\.weight' are one tensor.*break the tie"),
    (Decoder, on_grid({"head": COLUMN, "embed": COLUMN}), "break the tie"),
    (
        partial(Decoder, width=18, n_heads=9, n_kv_heads=9),
        on_grid(megatron()),
        "9 heads.*Use tp=3 or tp=9, or",
    ),
    (partial(Decoder, n_kv_heads=1), on_grid(megatron()), r"1 key-value heads, and 1 % 2 != 0\. Leave"),
    (
        partial(Attention, fused=True),
        on_grid({"qkv": pk.Colwise("tp", parts=(1, 2))}),
        "add up to 3, but it has 32",
    ),
    (MLP, on_grid({"up": pk.Colwise("tp", local=True)}, batch="tp"), "Leave out local=True"),
    (MLP, on_grid({"up": pk.Tablewise(0)}), "for embedding tables"),
    (MLP, on_grid({"up": COLUMN, "up.weight": pk.Layout(GRID, "dp")}), "both a Layout and a style"),
    (MLP, on_grid({"up.bias": pk.Layout(GRID, None, "dp")}), "Name fewer dims"),
    (MLP, on_grid(fully_shard="dp", units={Block}), "class Block.*Its classes are: Linear, MLP"),
    (in_one_memory, on_grid(fully_shard="dp"), "two tensors in the same memory"),
    (half_double, on_grid(fully_shard="dp"), "need one dtype"),
    (lambda: nn.ModuleList([MLP()]), on_grid(fully_shard="dp"), "ModuleList has no forward"),
    (around(Adapted, 2, 2), on_grid({"0": COLUMN}), "forward of its own"),
    (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), on_grid({"": COLUMN}), "computed from"),
    (around(nn.MultiheadAttention, 4, 2), on_grid({"*.out_proj": ROW}), "without calling it"),
    (around(nn.Embedding, 4, 2, max_norm=1), on_grid(batch="dp"), "drift apart"),
    (around(nn.Embedding, 4, 2, sparse=True), on_grid(fully_shard="dp"), "sparse=False"),
]


@pytest.mark.parametrize(
    ("build", "plan", "message"), [*MISFITS, (around(nn.LazyLinear, 2), on_grid(), "no shape")]
)
def test_plans_that_do_not_fit_the_model(build, plan, message):
    with pytest.raises(pk.ShardingError, match=message):
        plan.specs(build())


def test_bad_plans_fail_on_every_rank_and_leave_the_model_alone(run_ranks):
    def refused(model, plan, message, **options):
        def look():
            return [(type(m), sorted(vars(m)), [*map(id, m.parameters())]) for m in model.modules()]

        before, values = look(), copy.deepcopy(model.state_dict())
        with pytest.raises(pk.ShardingError, match=message):
            pk.shard(model, plan, **options)
        assert look() == before
        torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)

    def case():
        is_odd_one = dist.get_rank() == 2
        torch.manual_seed(dist.get_rank())
        for build, plan, message in MISFITS:
            refused(build(), plan, message)
        model = MLP()
        refused(model, pk.ShardingPlan(pk.Mesh(tp=8)), "needs ranks 0–7, but the world has 4")
        refused(model, pk.ShardingPlan(pk.Mesh(tp=3)), "has 3 ranks, but the world has 4")
        refused(model, on_grid({"nope" if is_odd_one else "up": COLUMN}), "'nope' matches no module")
        refused(model, on_grid({"up": ROW if is_odd_one else COLUMN}), "rank 2 has 'up' as Rowwise")
        refused(MLP(hidden=8 + is_odd_one), on_grid(), r"different models or plans.*\(9, 17\)")
        if not TAKES_ANY_RANK_ORDER:
            refused(model, pk.ShardingPlan(GRID.with_ranks([0, 1, 3, 2])), "Upgrade to torch 2.13")
        refused(model, on_grid(), "`init` is True", init="xavier")

        pk.shard(model, on_grid({"up": COLUMN}))
        assert model(torch.ones(17)).shape == (29,)
        with pytest.raises(pk.ShardingError, match="already sharded"):
            pk.shard(model, on_grid())
        with pytest.raises(pk.ShardingError, match="cannot be copied"):
            copy.deepcopy(model)

    run_ranks(4, case)


def test_the_default_batch_follows_a_replaced_data_axis():
    assert dataclasses.replace(pk.ShardingPlan(GRID), fully_shard="dp").batch_axes == ("dp",)


def test_a_plan_resolves_to_values():
    def rules(styles, **options):
        with torch.device("meta"):
            return on_grid(styles, fully_shard="dp", units={Block}, **options).resolve(Decoder())

    found = rules(megatron())
    assert len({found, rules(megatron()), pickle.loads(pickle.dumps(found))}) == 1
    assert len({found, rules(megatron(), recompute={Block}), rules({"*.up": COLUMN})}) == 3
    assert len({on_grid(megatron()), on_grid(megatron(), notes=("a note",))}) == 1
    up, down = found["layers.0.mlp.up"], found["layers.0.mlp.down"]
    assert (up.style, up.returns, up.feeds, down.takes) == (COLUMN, "split", down.name, "split")
    assert (up.tensors[0].unit, up.tensors[0].spec.layout) == ("layers.0", pk.Layout(GRID, ("tp", "dp")))
    assert rules({"*.up": COLUMN})["layers.0.mlp.up"].returns == "whole"
    with pytest.raises(dataclasses.FrozenInstanceError):
        up.style = ROW


def test_a_plan_as_a_table():
    mesh = pk.Mesh(tp=2)
    plan = pk.ShardingPlan(mesh, {"*.up": pk.Colwise("tp")}, outputs={"head": pk.Layout(mesh, "tp")})
    assert plan.to_frame().values.tolist() == [
        ["*.up", "styles", "Colwise('tp')"],
        ["head", "outputs", "Layout(Mesh(tp=2), 'tp')"],
    ]
