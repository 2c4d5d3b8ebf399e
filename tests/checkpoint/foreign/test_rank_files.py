"""Folders with one `torch.save` file a rank open as whole tensors, or say what they need."""

import pickle
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import parakit as pk
from tests.checkpoint.foreign.support import assert_same, flip_bit_of, noise
from tests.checkpoint.foreign.write_zero_folders import CONFIGS, FOLDERS, make_model, make_optimizer
from tests.checkpoint.helpers import raises

WHOLE = noise(7, 5)
PLACEMENTS = {
    "rows": [Shard(0), Shard(0)],
    "grid": [Shard(1), Shard(0)],
    "replicas": [Replicate(), Shard(1)],
    "whole": [Replicate(), Replicate()],
}


def make_layer():
    torch.manual_seed(0)
    return nn.Linear(5, 12)


def write_folders(root):
    from torch.distributed._shard import _shard_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def save(name, state):
        (root / name).parent.mkdir(exist_ok=True)
        torch.save(state, root / name)

    tensors = {name: distribute_tensor(WHOLE, mesh, placed) for name, placed in PLACEMENTS.items()}
    tensors["few"] = distribute_tensor(WHOLE[:1], mesh, [Shard(0), Shard(0)])
    tensors["slice"] = distribute_tensor(WHOLE, mesh["tp"], [Shard(0)])
    tensors["old"] = _shard_tensor(WHOLE, ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in range(4)]))
    state = {"tensors": tensors, "step": 7, "same": WHOLE, "seen": rank, "rng": torch.full((2,), rank)}
    save(f"kinds/rank{rank}.pt", state)
    layer = fully_shard(parallelize_module(make_layer(), mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    save(f"two/model_world_size_4_rank_{rank}.pt", layer.state_dict())
    save(f"two/extra_world_size_4_rank_{rank}.pt", {"step": 7})
    save(f"numbered/shard-{rank}.pt", layer.state_dict())
    save(f"partial/rank{rank}.pt", {"x": DTensor.from_local(WHOLE, mesh, [Partial(), Replicate()])})
    save(f"experts/rank{rank}.pt", {"x": DTensor.from_local(WHOLE + rank, mesh["tp"], [Shard(0)])})


@pytest.fixture(scope="module")
def folders(tmp_path_factory, run_ranks):
    root = tmp_path_factory.mktemp("ranks")
    run_ranks(4, write_folders, root)
    return root


@pytest.mark.parametrize("name", [*PLACEMENTS, "slice", "old", "few"])
def test_sharded_tensors_join(folders, name):
    found = pk.open_checkpoint(folders / "kinds").read(f"tensors.{name}")
    assert_same(found, WHOLE[:1] if name == "few" else WHOLE)


def test_what_differs_beside_sharded_tensors_is_kept_for_each_rank(folders, tmp_path):
    state = pk.load(pk.convert(folders / "kinds", tmp_path / "out", fsync=False))
    assert_same((state["step"], state["same"]), (7, WHOLE))
    assert state["seen"].by_rank == {0: 0, 1: 1, 2: 2, 3: 3}
    assert_same(state["rng"].by_rank[3], torch.full((2,), 3))
    assert pk.load(pk.open_checkpoint(folders / "kinds", split_dims={"rng": "first"}))["rng"].sum() == 0


def test_several_sets_of_files_lie_under_their_stems(folders):
    assert_same(pk.load(folders / "two"), {"extra": {"step": 7}, "model": make_layer().state_dict()})


def test_dtensors_show_that_numbered_files_are_those_of_ranks(folders):
    checkpoint = pickle.loads(pickle.dumps(pk.open_checkpoint(folders / "numbered")))
    assert_same(pk.load(checkpoint, nn.Linear(5, 12)).state_dict(), make_layer().state_dict())
    assert checkpoint.verify().checksummed


@pytest.mark.parametrize(
    ("folder", "file"),
    [("kinds", "rank1.pt"), ("kinds", "rank3.pt"), ("two", "model_world_size_4_rank_3.pt")],
)
def test_a_missing_file_is_an_error(folders, tmp_path, folder, file):
    shutil.copytree(folders / folder, tmp_path / "copy", ignore=shutil.ignore_patterns(file))
    with raises("unfinished|do not add up|missing"):
        pk.open_checkpoint(tmp_path / "copy")


@pytest.mark.parametrize(
    ("folder", "reason"), [("partial", "placement Partial"), ("experts", "different values for the same")]
)
def test_shares_that_make_no_tensor_are_refused(folders, folder, reason):
    with raises(reason):
        pk.open_checkpoint(folders / folder)


def test_one_file_gives_no_share_for_a_whole(folders, tmp_path):
    with pytest.warns(UserWarning, match="file of one rank"), raises("sharded tensor"):
        pk.convert(folders / "kinds/rank0.pt", tmp_path / "out.safetensors")


COLUMNS = {"layers.0.wq.weight": 0, "layers.0.wo.weight": 1, "layers.0.wq.bias": 0}
SPLIT_DIMS = {"*.wq.*": 0, "*.wo.weight": -1, "*": None}
LLAMA = {name: noise(7, 5, seed=dim) for name, dim in COLUMNS.items()}
LLAMA |= {"layers.0.wq.bias": torch.zeros(4), "norm.weight": noise(5)}


def write_parts(folder, pattern="consolidated.{:02}.pth"):
    for rank in range(2):
        parts = {n: t.chunk(2, COLUMNS[n])[rank] if n in COLUMNS else t for n, t in LLAMA.items()}
        (folder / pattern.format(rank)).parent.mkdir(exist_ok=True)
        torch.save(parts, folder / pattern.format(rank))
    return folder


@pytest.mark.parametrize("pattern", ["consolidated.{:02}.pth", "mp_rank_{:02}/model_optim_rng.pt", "{}.pt"])
def test_plain_parts_join_along_the_dims_that_the_user_gives(tmp_path, pattern):
    with raises("split_dims"):
        pk.open_checkpoint(write_parts(tmp_path, pattern))
    assert_same(pk.load(pk.open_checkpoint(tmp_path, split_dims=SPLIT_DIMS)), LLAMA)


@pytest.mark.parametrize(
    ("split_dims", "reason"),
    [
        (None, r"one torch.save file for each of 2 ranks.*'layers.\*.wq.weight', 'layers.\*.wo.weight'"),
        ({"*.wq.weight": 0, "*.wo.weight": 1}, r"how these join: 'layers.\*.wq.bias', 'norm.weight'"),
        ({"*.wq.*": 0, "*": None}, "'layers.0.wo.weight' differs between the files"),
        ({"*.wk.*": 0} | SPLIT_DIMS, r"matches '\*.wk.\*'"),
        ({"*.wq.weight": 1} | SPLIT_DIMS, "differ in dtype or in the other dims"),
        ({"*.wq.weight": 2} | SPLIT_DIMS, r"along dim 2: it has the shape"),
        ({"*": "rows"}, "split_dims takes"),
    ],
)
def test_dims_that_are_absent_or_wrong_are_named(tmp_path, split_dims, reason):
    with raises(reason):
        pk.open_checkpoint(write_parts(tmp_path), split_dims=split_dims)


def test_split_dims_are_for_such_folders_only(tmp_path):
    torch.save(LLAMA, tmp_path / "model.pt")
    for path in tmp_path, tmp_path / "model.pt":
        with raises("split_dims is for a folder"):
            pk.open_checkpoint(path, split_dims=SPLIT_DIMS)


def test_copies_and_stages_need_no_dims(tmp_path):
    for rank in range(2):
        torch.save({"shared": WHOLE, f"stage{rank}": WHOLE + rank}, tmp_path / f"rank_{rank}.pt")
    assert_same(pk.load(tmp_path), {"shared": WHOLE, "stage0": WHOLE, "stage1": WHOLE + 1})


def test_one_file_of_several_ranks_opens_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="only parts of tensors"):
        assert pk.load(write_parts(tmp_path) / "consolidated.00.pth")["layers.0.wq.weight"].shape == (4, 5)
    (tmp_path / "consolidated.01.pth").unlink()
    with warnings.catch_warnings(action="error"):
        pk.open_checkpoint(tmp_path / "consolidated.00.pth")


@pytest.mark.parametrize("name", CONFIGS)
def test_zero_folders_hold_what_deepspeed_gathers(name):
    checkpoint, whole = pk.open_checkpoint(FOLDERS / name), torch.load(FOLDERS / f"{name}-whole.pt")
    assert {key for key in checkpoint.tensors if not key.endswith(".step")} == whole.keys()
    assert_same({key: checkpoint.read(key) for key in whole}, whole)
    assert checkpoint.ties["model.4.weight"] == "model.0.weight"
    assert (checkpoint.values["global_steps"], checkpoint.values["epoch"]) == (2, 4)
    assert checkpoint.verify().checksummed


@pytest.mark.parametrize("name", CONFIGS)
def test_plain_torch_resumes_from_zero(name, tmp_path):
    model, whole = make_model(seed=1), torch.load(FOLDERS / f"{name}-whole.pt")
    optimizer = make_optimizer(model)
    converted = pk.convert(FOLDERS / name, tmp_path / "out", fsync=False)
    pk.load(converted, {"model": model, "optimizer": optimizer})
    assert_same(model[1].weight.detach(), whole["model.1.weight"])
    assert_same(optimizer.state[model[4].bias]["exp_avg_sq"], whole["optimizer.state.4.bias.exp_avg_sq"])
    model(torch.arange(7)).sum().backward()
    optimizer.step()
    assert {state["step"].item() for state in optimizer.state.values()} == {3}
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0.0]


@pytest.mark.parametrize(
    ("absent", "added", "reason"),
    [
        ("*rank_2*optim*", None, "on 3 ranks, but has the optimizer files of 2"),
        ("*optim*", None, "ZeRO-3 checkpoint without"),
        ("*rank_1*model*", None, "zero_pp_rank_1_mp_rank_00_model_states.pt is missing"),
        ("", "zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor or expert parallelism"),
        ("", "layer_01-model_00-model_states.pt", "pipeline"),
    ],
)
def test_zero_folders_that_do_not_join_are_refused(tmp_path, absent, added, reason):
    folder = shutil.copytree(FOLDERS / "stage3", tmp_path / "copy", ignore=shutil.ignore_patterns(absent))
    if added:
        (folder / added).touch()
    with raises(reason):
        pk.open_checkpoint(folder)


def test_damage_to_a_flat_tensor_stops_a_conversion(tmp_path):
    folder = shutil.copytree(FOLDERS / "stage3", tmp_path / "copy")
    flip_bit_of(torch.load(FOLDERS / "stage3-whole.pt")["model.1.weight"][0], folder)
    with raises("CRC"):
        pk.convert(folder, tmp_path / "out.pt", only="model")
