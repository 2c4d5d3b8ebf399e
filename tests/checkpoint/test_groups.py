"""Saves and loads by a subset of the ranks, or by one alone. The oracle is the whole tensor."""

import pytest
import torch
import torch.distributed as dist

import parakit as pk
from parakit.tensors.groups import process_group
from tests.checkpoint.helpers import assert_same, data_files
from tests.ranks import run_ranks

WHOLE = torch.arange(42.0).view(7, 6)
MESH = pk.Mesh(rep=2, dp=2)


def rows(whole):
    return pk.distribute(whole.clone(), pk.Layout(MESH, "dp"), source=None)


def message_of(call):
    try:
        call()
    except pk.CheckpointError as error:
        return str(error)


def on_ranks(root):
    rank, found = dist.get_rank(), {}
    pairs, columns = process_group(MESH, "dp"), process_group(MESH, "rep")
    outer = dist.new_group([1, 3])

    # Each replica saves a checkpoint of its own at the same time, and loads the other's.
    state = {"w": rows(WHOLE + rank // 2), "plain": torch.full((3,), rank // 2), "own": pk.PerRank(rank)}
    pk.save(root / f"pair{rank // 2}", state, group=pairs, fsync=False)
    pk.save_async(root / f"behind{rank // 2}", state, group=pairs, fsync=False).result()
    dist.barrier()
    for share in (False, True):
        state = {"w": rows(WHOLE * 0), "plain": torch.full((3,), 9), "own": pk.PerRank()}
        pk.load(root / f"pair{1 - rank // 2}", state, group=pairs, share_reads=share)
        found["swapped", share] = state["w"].to_local(), state["plain"], state["own"].value

    if rank == 3:
        manager = pk.CheckpointManager(root / "alone", keep=1, group="self")
        for step in (1, 2):
            manager.save(step, {"w": WHOLE * step, "own": pk.PerRank("mine")}, fsync=False)
        state = {"w": rows(WHOLE * 0), "own": pk.PerRank()}
        found["alone"] = manager.load(state), state["w"].to_local(), state["own"].value
        found["part"] = message_of(lambda: pk.save(root / "part", {"w": rows(WHOLE)}, group="self"))
    found["half"] = message_of(lambda: pk.save(root / "half", {"w": rows(WHOLE)}, group=columns))
    found["drift"] = message_of(lambda: pk.save(root / "drift", {"w": WHOLE + rank}, group=outer))
    found["broken"] = message_of(lambda: pk.save(root / "broken", {"x": {3: print}.get(rank)}, group=pairs))
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("groups")
    return root, run_ranks(4, on_ranks, root)


pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["pair", "behind"])
def test_a_groups_checkpoint_is_that_of_a_job_of_its_size(job, name):
    folder = job[0] / f"{name}1"
    saved = pk.load(folder)
    assert_same(saved["w"], WHOLE + 1)
    assert saved["own"].by_rank == {0: 2, 1: 3}
    assert [file.name[:9] for file in data_files(folder)] == ["rank00000", "rank00001"]
    assert pk.open_checkpoint(folder).tensors["w"].layout == pk.Layout(pk.Mesh(rep=1, dp=2), "dp")


@pytest.mark.parametrize("share", [False, True])
def test_a_group_loads_what_another_has_saved(job, share):
    for rank, found in enumerate(job[1]):
        other = 1 - rank // 2
        expected = (WHOLE + other).chunk(2)[rank % 2], torch.full((3,), other), rank ^ 2
        assert_same(found["swapped", share], expected)


def test_one_rank_alone_keeps_a_run_and_loads_its_shard(job):
    assert_same(job[1][3]["alone"], (2, WHOLE[4:] * 2, "mine"))


def test_a_group_that_holds_only_part_of_a_tensor_is_refused(job):
    root, found = job
    assert "Cannot save 'w' from rank 3 alone: other ranks hold parts" in found[3]["part"]
    assert "from ranks 0, 2 alone" in found[0]["half"]
    assert not (root / "part").exists()


def test_errors_name_ranks_as_the_job_numbers_them(job):
    assert "ranks 1 and 3 should hold equal copies" in job[1][1]["drift"]
    assert job[1][2]["broken"].startswith("On rank 3: Cannot save 'x'")
    assert job[1][0]["broken"] is None


def test_a_rank_outside_the_group_is_told_so(job):
    assert "Rank 2 is not in the group" in job[1][2]["drift"]


def test_something_else_is_no_group(tmp_path):
    with pytest.raises(pk.CheckpointError, match=r"group takes a process group.*not \[0\]"):
        pk.save(tmp_path, {}, group=[0])
