"""Stock `dcp.save` and `dcp.load` with parakit's writer and reader. The oracles are whole tensors."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import parakit as pk
from parakit.tensors.dtensor import full_tensor
from tests.checkpoint.foreign.support import awkward_tensors, flip_bit_of, noise
from tests.checkpoint.helpers import assert_same, make_model, raises, snapshot, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
Writer = partial(pk.DCPWriter, fsync=False)
WHOLE = noise(7, 5)
VALUES = {"step": 7, "betas": (0.9, 0.95), "pair": (noise(2), np.arange(3)), "groups": [{"lr": 0.1}]}


def save(state, path, **options):
    dcp.save(state, storage_writer=Writer(path, **options), no_dist=True)


def load(state, path, **options):
    dcp.load(state, storage_reader=pk.DCPReader(path, **options), no_dist=True)
    return state


def fails(match):
    return pytest.raises(dcp.CheckpointException, match=match)


def test_every_kind_of_entry_comes_back_through_either_load(tmp_path):
    state = {**awkward_tensors(), "turned": WHOLE.T, **VALUES}
    save(state, tmp_path)
    assert_same(pk.load(tmp_path), state)
    blank = {key: torch.zeros_like(v) if isinstance(v, torch.Tensor) else None for key, v in state.items()}
    assert_same(load(blank | {"groups": [{"lr": 0}]}, tmp_path), state)
    checkpoint = pk.open_checkpoint(tmp_path)
    assert (checkpoint.format, checkpoint.verify().checksummed) == ("parakit", True)


def test_the_reader_finds_damage(tmp_path):
    save({"w": WHOLE}, tmp_path)
    flip_bit_of(WHOLE, tmp_path)
    with fails("fails its checksum"):
        load({"w": torch.zeros(7, 5)}, tmp_path)


@pytest.mark.parametrize("format", ["torch", "dcp", "safetensors"])
def test_the_reader_opens_other_formats(tmp_path, format):
    pk.save(tmp_path / "a", {"model": {"w": WHOLE}}, fsync=False)
    pk.convert(tmp_path / "a", tmp_path / "b", format=format, fsync=False)
    assert_same(
        load({"model": {"w": torch.zeros(7, 5).double()}}, tmp_path / "b")["model"]["w"], WHOLE.double()
    )


def test_a_checkpoint_id_is_the_path_and_nothing_is_replaced_unasked(tmp_path):
    writer = Writer()
    dcp.save({"step": 1}, storage_writer=writer, checkpoint_id=tmp_path, no_dist=True)
    with fails("overwrite=True"):
        dcp.save({"step": 2}, storage_writer=writer, checkpoint_id=tmp_path, no_dist=True)
    assert pk.load(tmp_path) == {"step": 1}
    save({"step": 3}, tmp_path, overwrite=True)
    assert (pk.load(tmp_path), len(snapshot(tmp_path))) == ({"step": 3}, 2)


def test_pickles_need_leave_both_ways(tmp_path):
    with fails("allow_pickle"):
        save({"part": slice(3)}, tmp_path)
    save({"part": slice(3)}, tmp_path, allow_pickle=True)
    with fails("allow_pickle"):
        load({"part": None}, tmp_path)
    assert load({"part": None}, tmp_path, allow_pickle=True) == {"part": slice(3)}


def test_a_planner_that_caches_is_refused(tmp_path):
    class Caching(dcp.DefaultSavePlanner):
        pass

    with fails("enable_plan_caching=False"):
        dcp.save({"w": WHOLE}, storage_writer=Writer(tmp_path), planner=Caching(enable_plan_caching=True))
    with raises("no checkpoint"):
        pk.load(tmp_path)


def make_run(seed):
    model = fully_shard(make_model(seed))
    return model, torch.optim.AdamW(model.parameters())


def weights(model):
    return [full_tensor(parameter).detach().clone() for parameter in model.parameters()]


def on_ranks(root):
    mesh, rank, found = pk.Mesh(a=2, b=2), dist.get_rank(), {}

    def spread(whole, *dims):
        return pk.distribute(whole, pk.Layout(mesh, *dims))

    state = {
        "grid": spread(WHOLE, "a", "b"),
        "rows": spread(WHOLE, "b"),
        "few": spread(WHOLE[:1], ("a", "b")),
    }
    state |= {"whole": WHOLE, f"own{rank}": (torch.tensor(rank),), **VALUES}
    dcp.save(state, storage_writer=Writer(root / "kinds"))
    dcp.async_save(state, storage_writer=Writer(root / "async"), process_group=dist.new_group()).result()
    target = {name: spread(torch.zeros(7, 5), None, ("b", "a")) for name in ("grid", "rows", "whole")}
    dcp.load(target, storage_reader=pk.DCPReader(root / "kinds"))
    found["resharded"] = [full_tensor(tensor) for tensor in target.values()]

    model, optim = make_run(0)
    train(model, optim, 2)
    pk.save(root / "ours", {"model": model, "optim": optim}, fsync=False)
    saved = dict(zip(("model", "optim"), get_state_dict(model, optim), strict=True))
    dcp.save(saved, storage_writer=Writer(root / "theirs"))
    train(model, optim, 2)
    found["unbroken"] = weights(model)
    model, optim = make_run(1)
    blank = dict(zip(("model", "optim"), get_state_dict(model, optim), strict=True))
    dcp.load(blank, storage_reader=pk.DCPReader(root / "ours"))
    set_state_dict(model, optim, model_state_dict=blank["model"], optim_state_dict=blank["optim"])
    train(model, optim, 2)
    found["pk.save, dcp.load"] = weights(model)
    model, optim = make_run(2)
    pk.load(root / "theirs", {"model": model, "optim": optim})
    train(model, optim, 2)
    found["dcp.save, pk.load"] = weights(model)

    writer = Writer(root / "kinds", overwrite=True)
    with fails("without pickle"):
        dcp.save({"grid": spread(WHOLE * 2, "a"), f"own{rank}": rank or slice(1)}, storage_writer=writer)
    with raises("use_collectives=True"):
        dcp.save({"w": WHOLE}, storage_writer=writer, use_collectives=False)
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, run_ranks):
    root = tmp_path_factory.mktemp("dcp")
    return root, run_ranks(4, on_ranks, root)[3]


@pytest.mark.parametrize("name", ["kinds", "async"])
def test_ranks_write_whole_tensors_which_a_failed_overwrite_leaves(ranks, name):
    own = {f"own{rank}": (torch.tensor(rank),) for rank in range(4)}
    expected = {"grid": WHOLE, "rows": WHOLE, "few": WHOLE[:1], "whole": WHOLE, **own, **VALUES}
    assert_same(pk.load(ranks[0] / name), expected)


def test_the_reader_reshards(ranks):
    assert_same(ranks[1]["resharded"], [WHOLE] * 3)


@pytest.mark.parametrize("way", ["pk.save, dcp.load", "dcp.save, pk.load"])
def test_a_run_resumes_across_the_two_libraries(ranks, way):
    assert_same(ranks[1][way], ranks[1]["unbroken"])
