import copy
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import parakit as pk
from parakit.sharding.checks.distance import relative_error, share_error
from tests.sharding import planted
from tests.sharding.planted import Model, loss_fn, own_rows

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
MLP = "blocks.1.mlp"


def case(sharding, first=None, kind=None, *, model=Model, padded=False, loss=loss_fn, **options):
    def run(dtype, **more):
        return pk.check(model().to(dtype), sharding, planted.batch(padded=padded), loss, **options, **more)

    return run, first, kind


def mean_loss(logits, rows):
    total, count = loss_fn(logits, rows)
    return total / count


def seeded_by_rank():
    return Model(seed=dist.get_rank())


# The case, the module that must be named, and the kind of tensor that gives it away.
BUGS = {
    "a softmax over a share": case(
        planted.tensor_parallel, f"{MLP}.between", "output", model=lambda: Model(nn.Softmax(-1))
    ),
    "no sum in the forward pass": case(
        partial(planted.megatron, leave=(False, False)), f"{MLP}.down", "output"
    ),
    "a bias added on every rank": case(partial(planted.megatron, bias_once=False), f"{MLP}.down", "output"),
    "pieces in the wrong order": case(partial(planted.megatron, order=-1), f"{MLP}.down", "output"),
    "no sum in the backward pass": case(
        partial(planted.megatron, enter=(False, False)), f"{MLP}.up", "input gradient"
    ),
    "a gradient summed twice": case(partial(planted.megatron, leave=(True, True)), f"{MLP}.down", "gradient"),
    "a straight-through softmax over a share": case(
        planted.tensor_parallel,
        f"{MLP}.between",
        "input gradient",
        model=lambda: Model(planted.StraightThrough()),
    ),
    "a gradient clipped by a share's norm": case(
        planted.tensor_parallel,
        f"{MLP}.down",  # The hook is on its input.
        "input gradient",
        model=lambda: Model(planted.ClippedGradient()),
    ),
    "a parameter between the layers is not summed": case(
        planted.tensor_parallel, f"{MLP}.between", "gradient", model=lambda: Model(planted.HeadScale())
    ),
    "a broken tie": case(planted.untied, "embed", "gradient"),
    "a block left out of data parallelism": case(
        planted.unreduced_block, f"{MLP}.down", "gradient", share=own_rows
    ),
    "a mean of the ranks' means": case(planted.fsdp, "", "loss", padded=True, loss=mean_loss, share=own_rows),
    "ranks that were seeded differently": case(planted.fsdp, "embed", "parameter", model=seeded_by_rank),
    "batch normalisation over a rank's rows": case(
        pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp"),
        f"{MLP}.between",
        "output",
        model=lambda: Model(planted.RowNorm(64)),
    ),
    "a gradient that is off by 1%": case(planted.one_percent, "blocks.1.norm1", "gradient"),
    "a setting that differs on one rank": case(planted.wrong_on_one_rank, "blocks.2.norm1", "output"),
}

STYLES = {
    **{f"*.{name}": pk.Colwise("tp") for name in ("q", "k", "v", "up", "head")},
    **{f"*.{name}": pk.Rowwise("tp") for name in ("o", "down", "embed")},
}
TP = pk.ShardingPlan(pk.Mesh(tp=2), STYLES)
FSDP = partial(pk.ShardingPlan, pk.Mesh(dp=2), fully_shard="dp", units={planted.Block})

RIGHT = {
    "tensor parallelism": case(TP),
    "a softmax between the layers": case(TP, model=lambda: Model(nn.Softmax(-1))),
    "dropout": case(TP, model=lambda: Model(dropout=0.3)),
    "ranks that were seeded differently": case(TP, model=seeded_by_rank),
    "FSDP with uneven padding": case(FSDP(), padded=True),
    "FSDP with dropout and recomputation": case(
        FSDP(recompute={planted.Block}), model=lambda: Model(dropout=0.3)
    ),
    "mixed precision": case(FSDP(param_dtype=torch.bfloat16)),
    "gradients reduced in bfloat16": case(FSDP(reduce_dtype=torch.bfloat16)),
    "a batch along tp": case(pk.ShardingPlan(pk.Mesh(tp=2), STYLES, batch="tp")),
    "a whole table on one rank": case(
        pk.ShardingPlan(pk.Mesh(tp=2), {"embed": pk.Tablewise(1)}), model=lambda: without_tie(Model())
    ),
    "pk.shard in a function": case(lambda model: pk.shard(model, FSDP()), padded=True),
    "torch's tensor parallelism": case(planted.tensor_parallel),
    "torch's FSDP": case(planted.fsdp, padded=True, share=own_rows),
    "torch's FSDP in mixed precision": case(planted.fsdp_in_bfloat16, share=own_rows),
    "torch's DDP": case(nn.parallel.DistributedDataParallel, share=own_rows),
    "plain pieces and collectives": case(planted.megatron),
}


def without_tie(model):
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    return model


class Noisy(nn.Module):
    def forward(self, h):
        return h + torch.randn_like(h)


def refusal(model=None, plan=TP, batch=None, **options):
    with pytest.raises(pk.ShardingError) as caught:
        pk.check(model or Model(), plan, batch or planted.batch(), loss_fn, **options)
    return str(caught.value)


def on_meta():
    with torch.device("meta"):
        return Model()


def with_nan():
    model = Model()
    model.blocks[0].norm1.weight.data[0] = torch.nan
    return model


REFUSALS = {
    "sharded already": lambda: refusal(pk.shard(Model(), TP)),
    "on the meta device": lambda: refusal(on_meta()),
    "auto_plan": lambda: refusal(plan=pk.Mesh(tp=2)),
    "same global batch": lambda: refusal(batch=planted.batch(dist.get_rank())),
    "A plan has its own": lambda: refusal(share=own_rows),
    "too few rows": lambda: refusal(plan=FSDP(), batch={k: v[:1] for k, v in planted.batch().items()}),
    "loss on this batch is nan": lambda: refusal(with_nan()),
    "'blocks.1.mlp.between' draws random numbers": lambda: refusal(Model(Noisy()), FSDP()),
    "requires a gradient": lambda: refusal(Model().requires_grad_(dist.get_rank() == 0)),
}


def leaves_everything_as_it_was():
    model, batch = Model(planted.RowNorm(64), dropout=0.3, seed=dist.get_rank()), planted.batch()
    before, states = copy.deepcopy(model), (torch.get_rng_state(), np.random.get_state(), random.getstate())
    pk.check(model, TP, batch, loss_fn)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert pickle.dumps((np.random.get_state(), random.getstate())) == pickle.dumps(states[1:])
    assert all(module.training and not module._forward_hooks for module in model.modules())
    return [type(param) is nn.Parameter and param.grad is None for param in model.parameters()]


def under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        return pk.check(Model(), TP, planted.batch(), loss_fn)


# In bfloat16 a right plan is checked in float32 as well, so few need a float32 case of their own.
BUG_RUNS = [*((name, "float32") for name in BUGS), ("a gradient that is off by 1%", "bfloat16")]
RIGHT_RUNS = [
    (name, "float32" if "precision" in name or "bfloat16" in name else "bfloat16") for name in RIGHT
]
RIGHT_RUNS += [("tensor parallelism", "float32"), ("torch's FSDP", "float32")]
LARGE_BUGS = ["no sum in the backward pass", "a softmax over a share", "a broken tie"]


def run_all():
    found = {("bug", name, dtype): BUGS[name][0](DTYPES[dtype]) for name, dtype in BUG_RUNS}
    found.update({("right", name, dtype): RIGHT[name][0](DTYPES[dtype]) for name, dtype in RIGHT_RUNS})
    found.update({("16 bits", name): BUGS[name][0](torch.bfloat16, upcast=False) for name in LARGE_BUGS})
    found.update({words: refuse() for words, refuse in REFUSALS.items()})
    return {**found, "untouched": leaves_everything_as_it_was(), "autocast": under_autocast()}


@pytest.fixture(scope="module")
def by_rank(run_ranks):
    return run_ranks(2, run_all, timeout=280)


@pytest.fixture(scope="module")
def found(by_rank):
    return by_rank[0]


@pytest.mark.parametrize(("name", "dtype"), BUG_RUNS)
def test_a_planted_bug_is_found_and_placed(found, name, dtype):
    report = found["bug", name, dtype]
    assert not report.ok
    assert (report.first, report.difference.kind) == BUGS[name][1:], report


@pytest.mark.parametrize(("name", "dtype"), RIGHT_RUNS)
def test_a_right_plan_raises_no_alarm(found, name, dtype):
    report = found["right", name, dtype]
    assert report.ok, report
    assert report.first is None
    assert dtype == "float32" or "in float32 too, and agrees" in repr(report)
    gradients = report.to_frame().query("kind == 'gradient'")
    assert set(gradients.verdict) == {"same"}
    assert set(gradients.tensor) >= {name for name, _ in Model().named_parameters()}


@pytest.mark.parametrize("name", LARGE_BUGS)
def test_bfloat16_alone_places_a_large_bug(found, name):
    assert (found["16 bits", name].dtype, found["16 bits", name].first) == ("bfloat16", BUGS[name][1])


def test_tolerances_follow_the_dtype(found):
    fine, coarse = (found["right", "tensor parallelism", dtype].to_frame() for dtype in DTYPES)
    assert 1e-7 < fine.query("kind == 'output'").tolerance.max() < 1e-4
    assert 1e-3 < coarse.query("kind == 'output'").tolerance.max() < 0.1


def test_every_module_is_compared(found):
    outputs = found["right", "tensor parallelism", "float32"].to_frame().query("kind == 'output'")
    assert set(outputs.module) == {name for name, _ in Model().named_modules()} - {"blocks"}
    assert set(outputs.verdict) == {"same"}


def test_every_rank_gets_the_same_report(by_rank):
    key = ("bug", "a setting that differs on one rank", "float32")
    assert by_rank[0][key].to_frame().equals(by_rank[1][key].to_frame())
    assert by_rank[0][key].difference.ranks == (1,)


@pytest.mark.parametrize(
    ("name", "words"),
    [("a broken tie", "broke the tie"), ("batch normalisation over a rank's rows", "mixes the rows")],
)
def test_the_summary_gives_the_cause(found, name, words):
    assert words in repr(found["bug", name, "float32"])
    assert not found["bug", name, "float32"]


def test_autocast_sets_the_dtype(found):
    assert (found["autocast"].ok, found["autocast"].dtype) == (True, "bfloat16")


def test_the_model_and_the_generators_are_left_as_they_were(by_rank):
    assert all(all(found["untouched"]) for found in by_rank)


@pytest.mark.parametrize("words", REFUSALS)
def test_bad_input_is_refused_on_every_rank(by_rank, words):
    assert all(words in found[words] for found in by_rank)


def test_the_picture_names_the_module(found):
    figure = pk.show(found["bug", "no sum in the backward pass", "float32"], display=False)
    assert f"{MLP}.up" in [label.get_text() for label in figure.axes[0].texts]
    assert f"first at '{MLP}.up'" in str(figure)


class LoopsOverASet(nn.Module):
    """Each copy of this set has the other order."""

    def __init__(self):
        super().__init__()
        self.layer, self.scales = nn.Linear(2, 2), {7, 15}

    def forward(self, x):
        return {"loss": sum(self.layer(x * scale) for scale in self.scales).mean()}


def test_a_loop_over_a_set_raises_no_alarm(run_ranks):
    plan = pk.ShardingPlan(pk.Mesh(dp=1), fully_shard="dp")
    (report,) = run_ranks(1, lambda: pk.check(LoopsOverASet(), plan, torch.ones(3, 2)))
    assert report.ok, report


def test_both_kinds_of_parallelism_at_once(run_ranks):
    def run():
        plan = pk.auto_plan(Model(), pk.Mesh(dp=2, tp=2))
        assert pk.auto_plan(pk.shard(Model(), plan), plan.mesh) == plan
        return pk.check(Model(dropout=0.1).bfloat16(), plan, planted.batch(padded=True), loss_fn)

    report = run_ranks(4, run)[0]
    assert report.ok, report
    assert "It was checked in float32 too, and agrees there." in report.notes


@pytest.mark.parametrize(
    ("value", "plain", "error"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([3.0, 5.0, -torch.inf], [3.0, 4.0, -torch.inf], 0.2),
        ([3.0, 5.0, -3e38], [3.0, 4.0, -3e38], 0.2),
        ([3e-30, 5e-30], [3e-30, 4e-30], 0.2),
        ([3.0, torch.nan], [3.0, 4.0], torch.inf),
        ([3.0, 4.0], [3.0, -torch.inf], torch.inf),
        ([0.0, 1e-9], [0.0, 0.0], torch.inf),
    ],
)
def test_masks_and_extremes_hide_no_error(value, plain, error):
    assert relative_error(torch.tensor(value), torch.tensor(plain)) == pytest.approx(error)


def test_a_bare_share_is_compared_with_its_part():
    plain = torch.arange(1.0, 13.0).view(1, 12)
    assert share_error(plain[:, 6:], plain, 2) == 0
    assert share_error(plain[:, [2, 3, 6, 7, 10, 11]], plain, 2) == 0
    assert share_error(plain[:, 3:9], plain, 2) > 0.1
