"""Training state that is more than plain tensors beside their weights. The oracle is the unbroken run."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import LambdaLR, SequentialLR

import parakit as pk
from parakit.tensors.dtensor import full_tensor
from tests.checkpoint.foreign.support import dcp_save
from tests.checkpoint.helpers import assert_same, raises


def advance(run, steps, width=64):
    for _ in range(steps):
        run["optim"].zero_grad()
        run["model"](torch.linspace(-1, 1, 2 * width).view(2, width)).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):  # torchao compiles its step.
            run["optim"].step()
        if "schedule" in run:
            run["schedule"].step()
    return [full_tensor(parameter).detach().clone() for parameter in run["model"].parameters()]


def make_run(kind, seed, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = wrap(nn.Linear(64, 128))
    return {"model": model, "optim": kind(model.parameters(), lr=0.01)}


@pytest.mark.parametrize("format", ["parakit", "dcp", "torch"])
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_optimizers_resume_bit_for_bit(tmp_path, kind, format):
    kind = getattr(pytest.importorskip("torchao.optim"), kind)
    run = make_run(kind, 0)
    advance(run, 2)
    pk.save(tmp_path / "a", run, fsync=False)
    converted = pk.convert(tmp_path / "a", tmp_path / "b", format=format, fsync=False)
    expected = advance(run, 2)
    for steps in 0, 1:
        resumed = make_run(kind, 1)
        advance(resumed, steps)
        assert_same(advance(pk.load(converted, resumed), 2), expected)


def test_a_sharded_8_bit_optimizer_resumes_on_its_own_layout_and_no_other(tmp_path, run_ranks):
    def resume():
        from torchao.optim import AdamW8bit

        run = make_run(AdamW8bit, 0, fully_shard)
        advance(run, 2)
        pk.save(tmp_path, run, fsync=False)
        resumed = pk.load(tmp_path, make_run(AdamW8bit, 1, fully_shard))
        assert_same(advance(resumed, 2), advance(run, 2))
        with raises("'optim.state.weight.exp_avg' .* fit only the layout that saved them"):
            pk.load(tmp_path, make_run(AdamW8bit, 1))
        return dist.get_rank()

    pytest.importorskip("torchao")
    assert run_ranks(2, resume) == [0, 1]


def test_one_rank_cannot_save_a_sharded_subclass_alone(tmp_path, run_ranks):
    def save_alone():
        from torchao.optim import AdamW8bit

        run = make_run(AdamW8bit, 0, fully_shard)
        advance(run, 1)
        moment = run["optim"].state[run["model"].weight]["exp_avg"]
        with raises("Cannot save 'moment' from rank . alone"):
            pk.save(tmp_path / "alone", {"moment": moment}, group="self")
        return type(moment.to_local()).__name__

    pytest.importorskip("torchao")
    assert run_ranks(2, save_alone) == ["OptimState8bit"] * 2
    assert not (tmp_path / "alone").exists()


def test_a_subclass_is_filled_in_place_or_built_anew_and_never_cast(tmp_path):
    kind = pytest.importorskip("torchao.optim.subclass_8bit").OptimState8bit
    saved, target = kind.zeros((2, 256)), kind.zeros((2, 256))
    saved.copy_(torch.randn(2, 256))
    pk.save(tmp_path / "a", {"x": saved}, fsync=False)
    assert pk.load(tmp_path / "a", {"x": target})["x"] is target
    narrowed = pk.convert(tmp_path / "a", tmp_path / "b", dtype="bfloat16", fsync=False)
    for found in target, pk.load(narrowed)["x"]:
        assert_same(found.dequantize(), saved.dequantize())
    with raises(r"with the context \[True, .* but the target has \[False"):
        pk.load(tmp_path / "a", {"x": kind.zeros((2, 256), signed=False)})
    with raises("saved as the parts of a torchao.*OptimState8bit, but the target is Tensor"):
        pk.load(tmp_path / "a", {"x": torch.zeros(2, 256)})


def test_a_class_that_a_checkpoint_names_is_not_imported(tmp_path):
    parts = {"__tensor_subclass__": "this.Tensor", "inner": {"codes": torch.ones(2)}}
    pk.save(tmp_path, {"x": parts}, fsync=False)
    assert_same(pk.load(tmp_path)["x"], parts)
    with raises("is a this.Tensor; import that class first"):
        pk.load(tmp_path, {"x": None})


@pytest.mark.parametrize("format", ["parakit", "torch"])
def test_lazy_layers_that_have_not_run_resume_with_their_optimizer(tmp_path, format):
    def make():
        model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Linear(5, 2))
        return {"optim": torch.optim.Adam(model.parameters()), "model": model}

    run = make()
    with raises("lazy module's parameter"):
        pk.save(tmp_path / "early", {"optim": run["optim"]})
    advance(run, 2)
    if format == "torch":
        torch.save({key: value.state_dict() for key, value in run.items()}, tmp_path / "ckpt")
    else:
        pk.save(tmp_path / "ckpt", run, fsync=False)
    assert_same(advance(pk.load(tmp_path / "ckpt", make()), 2), advance(run, 2))


@pytest.mark.parametrize("keys", [("model", "optim"), ("optim",)])
@pytest.mark.parametrize(
    ("weights", "moments"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_moments_in_dcp_keep_a_dtype_of_their_own(tmp_path, weights, moments, keys):
    run, resumed = (make_run(torch.optim.Adam, seed, lambda model: model.to(weights)) for seed in (0, 1))
    model, optim = get_state_dict(*run.values())
    for state in optim["state"].values():
        state["exp_avg"] = torch.randn(state["exp_avg"].shape, dtype=moments)
    dcp_save({"model": model, "optim": optim}, tmp_path)
    pk.load(tmp_path, {key: resumed[key] for key in keys})
    assert_same(resumed["optim"].state[resumed["model"].bias]["exp_avg"], optim["state"]["bias"]["exp_avg"])


def test_moments_in_dcp_that_had_their_weights_dtype_follow_a_cast(tmp_path):
    run, resumed = make_run(torch.optim.Adam, 0), make_run(torch.optim.Adam, 1, nn.Module.bfloat16)
    advance(run, 1)
    dcp_save(dict(zip(run, get_state_dict(*run.values()), strict=True)), tmp_path)
    pk.load(tmp_path, resumed, cast=True)
    expected = run["optim"].state[run["model"].bias]["exp_avg"].bfloat16()
    assert_same(resumed["optim"].state[resumed["model"].bias]["exp_avg"], expected)


def warm_up(step, steps):
    return min(1, (step + 1) / steps)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_warm_up_that_stock_dcp_saved_resumes(tmp_path, is_nested):
    def make(seed):
        run = make_run(torch.optim.Adam, seed)
        schedules = [LambdaLR(run["optim"], partial(warm_up, steps=n)) for n in (8, 20)[: 1 + is_nested]]
        return run | {"schedule": SequentialLR(run["optim"], schedules, [4]) if is_nested else schedules[0]}

    run = make(0)
    advance(run, 2)
    model, optim = get_state_dict(run["model"], run["optim"])
    dcp_save({"model": model, "optim": optim, "schedule": run["schedule"]}, tmp_path)
    assert_same(advance(pk.load(tmp_path, make(1)), 4), advance(run, 4))


def test_a_data_loader_warns_on_another_number_of_ranks_unless_it_has_our_sampler(tmp_path, run_ranks):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    def make(ranks):
        sampler = pk.Sampler(range(32), pk.ShardingPlan(pk.Mesh(dp=ranks), replicate="dp"), batch_size=4)
        bare = loaders.StatefulDataLoader(range(32), batch_size=4)
        return {"bare": bare, "ours": loaders.StatefulDataLoader(range(32), batch_sampler=sampler)}

    def save_and_load():
        torch.manual_seed(0)
        pk.save(tmp_path, make(2), fsync=False)
        with warnings.catch_warnings(record=True, action="always") as caught:
            pk.load(tmp_path, make(2))
        return [str(warning.message) for warning in caught if "pk.Sampler" in str(warning.message)]

    assert run_ranks(2, save_and_load) == [[], []]
    with pytest.warns(UserWarning, match=r"saved on 2 ranks\. On 1, .*pk\.Sampler") as caught:
        pk.load(tmp_path, make(1))
    assert [str(w.message).split()[0] for w in caught if "pk.Sampler" in str(w.message)] == ["'bare'"]


def test_a_long_list_of_problems_is_cut_short_but_kept_on_the_error(tmp_path):
    pk.save(tmp_path, {"part": {f"old{n}": torch.zeros(1) for n in range(500)}}, fsync=False)
    with raises("1,000 problems(.|\n)*and 480 more missing, 480 more unexpected") as error:
        pk.load(tmp_path, {"part": {f"new{n}": torch.zeros(1) for n in range(500)}})
    assert len(str(error.value)) < 5000
    assert len(set(copy.copy(error.value).problems)) == 1000
