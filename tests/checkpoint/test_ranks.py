"""Saves and loads on real ranks. Each launch runs several cases, to spare the start-up."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import parakit as pk
from tests.checkpoint.helpers import assert_same, data_files, flip, make_model, raises, train


def each(cases, folder):
    for case in cases:
        case(folder / case.__name__, dist.get_rank())


def differing_copies_are_refused(path, rank):
    mine = torch.tensor([0.0, 1.0]) + 2 * rank
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data[0] = mine
    replicated = DTensor.from_local(mine, init_device_mesh("cpu", (2,)), run_check=False)
    for value in (
        mine,
        layer,
        replicated,
        rank,
        {"deep": [rank]},
        {rank: 1},
        torch.zeros(rank + 1),
        [1, True][rank],
    ):
        with raises("Cannot save 'x(.|\n)*PerRank"):
            pk.save(path, {"same": torch.ones(3), "x": value})
    assert not path.exists()
    pk.save(path, {"x": mine, "rank": rank}, check_replicas=False)
    assert (pk.load(path)["x"] % 2).tolist() == [0, 1]
    assert pk.load(path)["rank"] == 0


def buffers_come_whole_from_the_lowest_rank(path, rank):
    norm = nn.BatchNorm1d(5000, affine=False)
    norm.running_mean.fill_(rank + 1)
    pk.save(path, {"norm": norm})
    assert pk.load(path, {"norm": norm})["norm"].running_mean.unique().tolist() == [1]


def a_partial_tensor_is_refused(path, rank):
    partial = DTensor.from_local(torch.ones(2) * rank, init_device_mesh("cpu", (2,)), [Partial()])
    with raises("'x': it is Partial"):
        pk.save(path, {"x": partial})
    pk.save(path, {"x": pk.reshard(partial, pk.layout_of(partial))})
    assert pk.load(path)["x"].tolist() == [1, 1]
    with raises("'x' is Partial"):
        pk.load(path, {"x": partial})


def ddp_leaves_no_trace_and_shares_the_writing(path, rank):
    model = nn.parallel.DistributedDataParallel(make_model(width=300))
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer)
    pk.save(path, {"model": torch.compile(model, backend="eager"), "optim": optimizer})
    bare = make_model(1, width=300)
    loaded = pk.load(path, {"model": bare, "optim": optim.Adam(bare.parameters())})
    assert_same(bare.state_dict(), model.module.state_dict())
    assert_same(loaded["optim"].state_dict(), optimizer.state_dict())
    sizes = [sum(f.stat().st_size for f in data_files(path) if f"rank0000{r}" in f.name) for r in (0, 1)]
    assert max(sizes) <= 1.02 * sum(sizes) / 2
    assert sum(sizes) < 1.02 * pk.open_checkpoint(path).nbytes


def ranks_that_make_different_calls_are_told(path, rank):
    with raises("rank 0 asked for .*0 with.*rank 1 for .*1 with"):
        pk.save(path / str(rank), {"a": 1})
    for name in "01":
        pk.save(path / name, {"a": 1})
    with raises("different checkpoints"):
        pk.load(path / str(rank), {"a": 0})


def one_ranks_misfit_stops_all_before_any_change(path, rank):
    pk.save(path, {"a": torch.ones(2), "b": torch.ones(2)})
    state = {"a": torch.zeros(2), "b": torch.zeros(2 + rank)}
    with raises(r"shape: 'b'.*\(on rank 1\)"):
        pk.load(path, state)
    assert not state["a"].any()


def a_rank_opens_only_its_files_and_damage_reaches_all(path, rank):
    state = {"w": pk.distribute(torch.ones(8, 4), pk.Layout(pk.Mesh(dp=2), "dp"))}
    pk.save(path, state)
    wrapped = state["w"] * 0
    assert pk.load(path, {"w": pk.PerRank(wrapped)})["w"].value is wrapped
    assert wrapped.to_local().all()
    opened, real_open = set(), os.open
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            os, "open", lambda name, *rest: (opened.add(os.path.basename(name)), real_open(name, *rest))[1]
        )
        pk.load(path, state)
    assert opened == {"parakit.json", data_files(path)[rank].name}
    if rank == 0:
        flip(data_files(path)[1], -1)
    dist.barrier()
    with raises(f"On rank 1: .*{data_files(path)[1].name}.*'w'(.|\n)*partly overwritten"):
        pk.load(path, state)


def a_hand_sharded_meta_model_is_materialised(path, rank):
    model = make_model(tied=True)
    pk.save(path, model)
    with torch.device("meta"):
        empty = make_model(1, tied=True)
    fully_shard(empty[1])
    fully_shard(empty)
    optimizer = optim.SGD(empty.parameters(), lr=0.1)
    pk.load(path, empty)
    train(empty, optimizer, 2)
    train(model, optim.SGD(model.parameters(), lr=0.1), 2)
    for ours, theirs in zip(empty.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs)


def test_on_two_ranks(run_ranks, tmp_path):
    cases = [
        differing_copies_are_refused,
        buffers_come_whole_from_the_lowest_rank,
        a_partial_tensor_is_refused,
        ddp_leaves_no_trace_and_shares_the_writing,
        ranks_that_make_different_calls_are_told,
        one_ranks_misfit_stops_all_before_any_change,
        a_rank_opens_only_its_files_and_damage_reaches_all,
        a_hand_sharded_meta_model_is_materialised,
    ]
    run_ranks(2, each, cases, tmp_path)


def save_seven_rows(path):
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    layer = nn.Linear(3, 7)
    layer.weight.data, layer.bias.data = torch.arange(21.0).view(7, 3), torch.arange(7.0)
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    few = distribute_tensor(torch.tensor([[5.0], [6.0]]), init_device_mesh("cpu", (6,)), [Shard(0)])
    pk.save(path, {"layer": layer, "few": few})


def test_fsdp_over_tensor_parallelism_keeps_the_order_and_empty_shards_displace_nothing(run_ranks, tmp_path):
    run_ranks(6, save_seven_rows, tmp_path)
    layer = {"weight": torch.arange(21.0).view(7, 3), "bias": torch.arange(7.0)}
    assert_same(pk.load(tmp_path), {"layer": layer, "few": torch.tensor([[5.0], [6.0]])})


class Loader:
    def __init__(self):
        self.seen = []

    def state_dict(self):
        return {"seen": torch.tensor(self.seen)}

    def load_state_dict(self, state):
        self.seen = state["seen"].tolist()


def make_sharded_run(seed):
    model = fully_shard(make_model(seed, tied=True))
    return {"model": model, "optim": optim.AdamW(model.parameters(), lr=0.1), "loader": pk.PerRank(Loader())}


def resume_on_the_same_mesh(path, rank):
    run = make_sharded_run(0)
    train(run["model"], run["optim"], 2)
    torch.manual_seed(rank)
    run["loader"].value.seen = list(range(rank + 1))
    pk.save(path, run | {"rng": pk.PerRank(torch.get_rng_state()), "rank": pk.PerRank(rank)})
    draw = torch.rand(3)
    train(run["model"], run["optim"], 2)

    resumed = pk.load(path, make_sharded_run(1) | {"rng": pk.PerRank(torch.get_rng_state()), "rank": None})
    torch.set_rng_state(resumed["rng"].value)
    assert torch.equal(torch.rand(3), draw)
    assert (resumed["loader"].value.seen, resumed["rank"].value) == (list(range(rank + 1)), rank)
    train(resumed["model"], resumed["optim"], 2)
    for key in ("model", "optim"):
        assert_same(resumed[key].state_dict(), run[key].state_dict())


def make_stage(seed, stage, mesh=None):
    model = make_model(seed)
    for index in {0: (1, 3), 1: (0,), None: ()}[stage]:
        model[index] = nn.Identity()
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 3
    optimizer.step()
    return {"model": model, "optim": optimizer}


def pipeline_stages(path, rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))["dp"]
    stage = make_stage(0, rank // 2, mesh)
    pk.save(path, stage | {f"only{rank // 2}": torch.ones(2) * (rank // 2), "step": 3})
    whole, expected = pk.load(path, make_stage(1, None)), make_stage(0, None)
    swapped = pk.load(path, make_stage(1, 1 - rank // 2, mesh))
    for key in ("model", "optim"):
        assert_same(whole[key].state_dict(), expected[key].state_dict())
        assert_same(swapped[key].state_dict(), make_stage(0, 1 - rank // 2)[key].state_dict())
    assert pk.open_checkpoint(path).tensors["only1"].layout == pk.Layout(pk.Mesh(world=2).with_ranks([2, 3]))
    with raises("unexpected: 'model.0.weight'\\s.*\n.*unexpected: 'optim.state.0.weight'"):
        pk.load(path, make_stage(1, 1, mesh))
    other_rate = copy.copy(stage)
    other_rate["optim"].param_groups[0]["lr"] = rank
    with raises(r"'optim.param_groups.0.lr': it is 0 on rank 0, but 1 on rank 1"):
        pk.save(path, other_rate, overwrite=True)


def stages_under_their_own_keys(path, rank):
    def make(seed):
        torch.manual_seed(seed + rank)
        layer = nn.Linear(2, 2 + rank)
        optimizer = optim.Adagrad(layer.parameters(), lr=seed + rank + 1, initial_accumulator_value=seed)
        return {f"stage{rank}": layer, "optim": optimizer}

    pk.save(path, make(0))
    for key, value in pk.load(path, make(9)).items():
        assert_same(value.state_dict(), make(0)[key].state_dict())


def resize(path, saved_by, here):
    rank = dist.get_rank()
    with raises(f"'rank' is a PerRank saved by {saved_by} ranks, not {dist.get_world_size()}.*on_resize"):
        pk.load(path, {"rank": pk.PerRank(-1)})
    for policy, value in (("keep", -1), ("cycle", rank % saved_by), ("gather", list(range(saved_by)))):
        assert pk.load(path, {"rank": pk.PerRank(-1, on_resize=policy)})["rank"].value == value
    with raises("by_rank"):
        _ = pk.load(path)["rank"].value
    pk.save(here, {"rank": pk.PerRank(rank)})


def test_on_four_ranks_then_two_then_four(run_ranks, tmp_path):
    run_ranks(4, each, [resume_on_the_same_mesh, pipeline_stages, stages_under_their_own_keys], tmp_path)
    run_ranks(2, resize, tmp_path / "resume_on_the_same_mesh", 4, tmp_path / "two")
    run_ranks(4, resize, tmp_path / "two", 2, tmp_path / "four")
