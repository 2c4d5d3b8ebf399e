"""Modules, optimizers and schedulers in one process. The oracle is the run that was never interrupted."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import parakit as pk
from tests.checkpoint.helpers import assert_same, make_model, raises, train

save = partial(pk.save, fsync=False)

OPTIMIZERS = [
    optim.AdamW,
    partial(optim.Adam, amsgrad=True, lr=torch.tensor(0.01)),
    partial(optim.SGD, lr=0.1, momentum=0.9),
    optim.NAdam,
    optim.ASGD,
    optim.Adagrad,
    optim.Adafactor,
    optim.Rprop,
]


def make_run(make_optimizer, seed, **model_options):
    model = make_model(seed, **model_options).double()
    parameters = list(model.parameters())
    optimizer = make_optimizer([{"params": parameters[:2], "lr": 0.02 + seed}, {"params": parameters[2:]}])
    return {"optim": optimizer, "model": model, "schedule": optim.lr_scheduler.MultiStepLR(optimizer, [3])}


def advance(run, steps):
    train(run["model"], run["optim"], steps, run["schedule"])


def assert_same_run(found, expected):
    for key in expected:
        assert_same(found[key].state_dict(), expected[key].state_dict(), key)


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_a_resumed_run_continues_bit_for_bit(tmp_path, make_optimizer):
    run = make_run(make_optimizer, 0)
    advance(run, 2)
    save(tmp_path, run)
    advance(run, 3)
    for target in ("fresh", "with gradients", "stepped"):
        resumed = make_run(copy.deepcopy(make_optimizer), 1)
        if target == "with gradients":
            resumed["model"](torch.arange(7)).sum().backward()
        advance(resumed, target == "stepped")
        assert pk.load(tmp_path, resumed) is resumed
        advance(resumed, 3)
        assert_same_run(resumed, run)


def test_saving_an_optimizer_that_has_not_stepped_changes_nothing(tmp_path):
    plain, saved, loaded = (make_run(optim.AdamW, seed) for seed in (0, 0, 1))
    save(tmp_path, saved)
    assert not saved["optim"].state
    advance(loaded, 2)
    pk.load(tmp_path, loaded)
    for run in (plain, saved, loaded):
        advance(run, 2)
        assert_same_run(run, plain)


def test_a_tie_is_stored_once_and_survives(tmp_path):
    run, resumed = make_run(optim.Adam, 0, tied=True), make_run(optim.Adam, 1, tied=True)
    advance(run, 1)
    save(tmp_path, run)
    checkpoint = pk.open_checkpoint(tmp_path)
    assert checkpoint.ties == {"model.3.weight": "model.0.weight"}
    assert checkpoint.follows["optim.state.0.weight.exp_avg"] == "model.0.weight"
    assert not any(name.startswith("optim.state.3.weight") for name in checkpoint.tensors)
    pk.load(tmp_path, resumed)
    assert resumed["model"][3].weight is resumed["model"][0].weight
    assert_same_run(resumed, run)
    whole = pk.load(tmp_path)["model"]
    assert whole["3.weight"] is whole["0.weight"]
    untied = pk.load(tmp_path, {"model": make_model(1).double()})["model"]
    assert_same(untied.state_dict(), run["model"].state_dict())


def test_a_tied_target_needs_one_saved_tensor_or_two_equal_ones(tmp_path):
    model, tied = make_model(0), make_model(1, tied=True)
    before = copy.deepcopy(tied.state_dict())
    save(tmp_path, model)
    for strict in (True, False):
        with raises(r"'0\.weight' and '3\.weight' are one tied tensor(.|\n)*not changed"):
            pk.load(tmp_path, tied, strict=strict)
    assert_same(tied.state_dict(), before)
    for dropped, kept in (("3.weight", 0), ("0.weight", 3)):
        assert_same(pk.load(tmp_path, tied, rename={dropped: None})[3].weight, model[kept].weight)
    model[3].weight.data.copy_(model[0].weight)
    save(tmp_path, model, overwrite=True)
    assert_same(pk.load(tmp_path, tied).state_dict(), model.state_dict())


def test_milestones_stay_integers_over_two_saves(tmp_path):
    def make(milestone):
        optimizer = optim.SGD(make_model().parameters(), lr=1.0)
        return {"optim": optimizer, "schedule": optim.lr_scheduler.MultiStepLR(optimizer, [milestone])}

    save(tmp_path / "first", make(25))
    save(tmp_path / "second", pk.load(tmp_path / "first", make(3)))
    run, rates = pk.load(tmp_path / "second", make(4)), []
    for _ in range(26):
        rates.append(run["optim"].param_groups[0]["lr"])
        run["optim"].step()
        run["schedule"].step()
    assert rates == [1.0] * 25 + [0.1]


def test_values_without_tensors_are_replaced(tmp_path):
    save(
        tmp_path,
        {"seen": {"x": 1}, "epoch": 20, "best": torch.ones(2), "log": {"n": 3, "sum": torch.ones(1)}},
    )
    log = {"n": 0, "sum": torch.zeros(1)}
    state = pk.load(tmp_path, {"seen": {}, "epoch": 0, "best": None, "log": log})
    assert_same(
        state, {"seen": {"x": 1}, "epoch": 20, "best": torch.ones(2), "log": {"n": 3, "sum": torch.ones(1)}}
    )
    assert state["log"] is log
    assert pk.load(tmp_path, {"seen": {"y": 2}}) == {"seen": {"x": 1}}


def test_only_a_lossless_change_of_dtype_needs_no_cast(tmp_path):
    weight = torch.randn(5, 3) * 9
    save(tmp_path, {"w": weight})
    for dtype in (torch.bfloat16, torch.int64):
        with raises(f"float32.*{str(dtype)[6:]}.*cast=True"):
            pk.load(tmp_path, {"w": torch.zeros(5, 3, dtype=dtype)})
        assert_same(
            pk.load(tmp_path, {"w": torch.zeros(5, 3, dtype=dtype)}, cast=True)["w"], weight.to(dtype)
        )
    assert_same(pk.load(tmp_path, {"w": torch.zeros(3, 5, dtype=torch.float64).T})["w"], weight.double())


def test_moments_follow_their_parameters_dtype_only_if_they_had_it(tmp_path):
    def make(dtype):
        model = make_model().to(dtype)
        return {"model": model, "optim": optim.Adam(model.parameters())}

    run = make(torch.bfloat16)
    train(*run.values())
    state = run["optim"].state[run["model"][0].weight]
    state |= {"master": torch.randn(7, 5), "counts": torch.arange(3), "kind": "text"}
    save(tmp_path, run)
    assert_same_run(pk.load(tmp_path, make(torch.bfloat16)), run)
    wide = pk.load(tmp_path, make(torch.float32))
    assert_same(wide["optim"].state[wide["model"][0].weight]["exp_avg"], state["exp_avg"].float())


def test_optimizer_state_goes_by_name_not_by_order(tmp_path):
    model, other = make_model(0), make_model(1)
    optimizer = optim.Adam([{"params": model[1].parameters(), "lr": 0.5}, {"params": model[3].parameters()}])
    train(model, optimizer)
    save(tmp_path, {"model": model, "optim": optimizer})
    groups = [{"params": list(other[index].parameters())[::-1]} for index in (3, 1)]
    reordered = pk.load(tmp_path, {"model": other, "optim": optim.Adam(groups)})["optim"]
    assert [group["lr"] for group in reordered.param_groups] == [0.001, 0.5]
    for ours, theirs in zip(list(other.parameters())[1:], list(model.parameters())[1:], strict=True):
        assert_same(reordered.state[ours], optimizer.state[theirs])
    merged = optim.Adam([*other[1].parameters(), *other[3].parameters()])
    with raises("not grouped as the saved"):
        pk.load(tmp_path, {"model": other, "optim": merged})


def test_an_optimizer_alone_goes_by_position_and_one_over_two_modules_by_path(tmp_path):
    def make(seed):
        model = make_model(seed)
        return {"a": model[1], "b": model[3], "optim": optim.Adam(model.parameters())}, model

    run, model = make(0)
    train(model, run["optim"])
    save(tmp_path, run)
    assert list(pk.load(tmp_path)["optim"]["state"]) == [0, "a.weight", "a.bias", "b.weight", "b.bias"]
    assert_same_run(pk.load(tmp_path, make(1)[0]), run)
    assert_same_run(pk.load(tmp_path, {"optim": make(1)[0]["optim"]}), {"optim": run["optim"]})


def test_wrappers_leave_no_trace_in_names(tmp_path):
    model = make_model(0)
    names = list(model.state_dict())
    wrapped = copy.deepcopy(model)
    wrapped[1], wrapped[3] = checkpoint_wrapper(wrapped[1]), nn.DataParallel(wrapped[3])
    wrapped = torch.compile(wrapped, backend="eager")
    save(tmp_path / "wrapped", {"model": wrapped, "optim": optim.Adagrad(wrapped.parameters())})
    assert list(pk.load(tmp_path / "wrapped")["optim"]["state"]) == names
    assert_same(
        pk.load(tmp_path / "wrapped", {"model": make_model(1)})["model"].state_dict(), model.state_dict()
    )
    save(tmp_path / "bare", make_model(2))
    assert_same(list(pk.load(tmp_path / "bare", wrapped).parameters()), list(make_model(2).parameters()))
    save(tmp_path / "own", nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}))
    assert list(pk.open_checkpoint(tmp_path / "own").tensors) == ["module.weight"]


def test_objects_get_their_state_through_their_own_methods(tmp_path):
    class Average:
        def __init__(self, count):
            self.held = {"count": count, "mean": torch.full((2,), float(count))}

        def state_dict(self):
            return self.held

        def load_state_dict(self, state):
            self.held.clear()
            self.held.update(state)

    class Tagged(nn.Linear):
        tag = None

        def get_extra_state(self):
            return {"tag": self.tag}

        def set_extra_state(self, state):
            self.tag = state["tag"]

    layer, generator = Tagged(2, 3), torch.Generator().manual_seed(5)
    layer.tag = ("v", 2)
    save(tmp_path, {"average": Average(4), "layer": layer, "lazy": nn.Linear(4, 2), "generator": generator})
    state = {
        "average": Average(0),
        "layer": Tagged(2, 3),
        "lazy": nn.LazyLinear(2),
        "generator": torch.Generator(),
    }
    pk.load(tmp_path, state)
    assert_same(state["average"].held, Average(4).held)
    assert state["layer"].tag == ("v", 2)
    assert_same(state["lazy"].weight, pk.load(tmp_path)["lazy"]["weight"])
    assert torch.rand(1, generator=state["generator"]) == torch.rand(1, generator=generator)


def test_flat_nested_and_renamed_states_meet(tmp_path):
    run = make_run(optim.Adam, 0)
    advance(run, 1)
    expected = run["model"].state_dict()
    save(tmp_path / "nested", run)
    save(tmp_path / "flat", expected)

    def fresh():
        return make_model(1).double()

    flat = {f"model.{name}": tensor for name, tensor in fresh().state_dict().items()}
    assert_same(list(pk.load(tmp_path / "nested", flat).values()), list(expected.values()))
    assert_same(pk.load(tmp_path / "flat", fresh()).state_dict(), expected)
    assert_same(pk.load(tmp_path / "flat", {"m": fresh()}, rename={"": "m."})["m"].state_dict(), expected)
    assert_same(pk.load(tmp_path / "nested", fresh(), rename={"model.": "", "": None}).state_dict(), expected)

    inner = make_run(optim.Adam, 1)
    renamed = {"net": nn.ModuleDict({"body": inner["model"]}), "opt": inner["optim"]}
    pk.load(tmp_path / "nested", renamed, rename={"model.": "net.body.", "optim.": "opt."})
    assert_same(inner["optim"].state_dict(), run["optim"].state_dict())
    with raises("which another entry has too"):
        pk.load(tmp_path / "flat", fresh(), rename=lambda name: "same")


def test_a_meta_model_is_materialised_with_its_ties_and_its_optimizer(tmp_path):
    run = make_run(optim.Adam, 0, tied=True)
    advance(run, 1)
    save(tmp_path, run)
    with torch.device("meta"):
        resumed = make_run(optim.Adam, 1, tied=True)
    resumed["model"].register_buffer("scale", torch.empty(1, device="meta"), persistent=False)
    with raises("'model.scale' is a buffer on the meta device"):
        pk.load(tmp_path, resumed)
    del resumed["model"].scale
    pk.load(tmp_path, resumed)
    assert resumed["model"][3].weight is resumed["model"][0].weight
    advance(run, 2)
    advance(resumed, 2)
    assert_same_run(resumed, run)


def test_all_misfits_are_listed_before_anything_changes(tmp_path):
    saved = {name: torch.ones(2) for name in ("good", "weight", "long", "wide", "spare")}
    save(tmp_path, {"part": saved | {"count": 3}, "step": 5, "other": torch.ones(1)})
    part = {name: torch.zeros(2) for name in ("good", "weigth", "count")}
    part |= {"long": torch.zeros(3), "wide": torch.zeros(2, dtype=torch.float16)}
    state = {"part": part, "step": 0, "epoch": 0}
    before = copy.deepcopy(state)
    with raises("7 problems") as error:
        pk.load(tmp_path, state)
    for line in (
        "missing: 'part.weigth' is not in the checkpoint; did you mean 'part.weight'?",
        "missing: 'epoch'",
        "unexpected: 'part.spare'",
        "shape: 'part.long' was saved with shape (2,), but the target has (3,)",
        "dtype: 'part.wide'",
        "type: 'part.count' was saved as int, but the target is Tensor",
    ):
        assert line in str(error.value)
    assert_same(state, before)
    with pytest.warns(UserWarning, match="7 problems"):
        pk.load(tmp_path, state, strict=False)
    before["part"]["good"], before["step"] = torch.ones(2), 5
    assert_same(state, before)


def test_an_optimizer_that_does_not_fit_never_gets_blank_moments(tmp_path):
    run, wider = make_run(optim.Adam, 0), make_run(optim.Adam, 1, width=6)
    advance(run, 1)
    save(tmp_path, run)
    with raises("another kind of optimizer, without momentum"):
        pk.load(tmp_path, make_run(optim.SGD, 1))
    with pytest.warns(UserWarning, match=r"'optim.state.0.weight.exp_avg' was saved for shape \(7, 5\)"):
        pk.load(tmp_path, wider, strict=False)
    assert_same(wider["optim"].state_dict()["state"], {4: run["optim"].state[run["model"][3].bias]})
