import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import parakit as pk
from parakit.geometry.box_array import BoxArray
from parakit.planning.byte_ranges import Fetches, checksum_block
from parakit.planning.load_plan import transfer_of
from tests.strategies import layouts, shapes


def rows(shape, ranks, dtype="float32"):
    return pk.TensorSpec(shape, dtype, pk.Layout(pk.Mesh(dp=ranks), "dp"))


def reads(size, saved_on, loaded_on, rank):
    plan = pk.plan_load({"w": rows((size,), saved_on)}, {"w": rows((size,), loaded_on)})
    return [(*r.source.offsets, *r.source_offsets, *r.target_offsets, *r.sizes) for r in plan.reads(rank)]


def test_known_answers():
    # (the chunk's start, source offset, target offset, size)
    assert reads(120, 4, 3, rank=1) == [(30, 10, 0, 20), (60, 0, 20, 20)]
    assert reads(128, 8, 4, rank=1) == [(32, 0, 0, 16), (48, 0, 16, 16)]
    assert reads(128, 4, 8, rank=1) == [(0, 16, 0, 16)]
    plan = pk.plan_load({"w": rows((16,), 2)}, pk.Layout.from_boxes({0: [pk.Box((4,), (7,))]}))
    assert [read.sizes for read in plan.reads(0)] == [(4,), (3,)]


@given(st.data(), shapes())
def test_running_a_plan_gives_each_rank_its_part_of_the_whole_tensor(data, shape):
    saved, wanted = (pk.TensorSpec(shape, "int64", data.draw(layouts(shape))) for _ in range(2))
    whole = np.arange(saved.numel).reshape(shape)
    save_plan = pk.plan_save({"w": saved})
    writers = {write.box: rank for rank in range(save_plan.world_size) for write in save_plan.writes(rank)}
    plan = pk.plan_load({"w": saved}, {"w": wanted})
    traffic = np.zeros((save_plan.world_size, plan.world_size), dtype=int)
    for rank in range(plan.world_size):
        held = {box: np.full(box.sizes, -1) for box in wanted.boxes(rank)}
        for read in plan.reads(rank):
            piece = np.asarray(whole[read.source.slices])[pk.Box(read.source_offsets, read.sizes).slices]
            held[read.target][pk.Box(read.target_offsets, read.sizes).slices] = piece
            traffic[writers[read.source], rank] += piece.nbytes
        assert all(np.array_equal(values, whole[box.slices]) for box, values in held.items())
        fetched = sum(stop - start for read in plan.reads(rank) for start, stop in plan.byte_ranges(read))
        assert plan.bytes_read_per_rank()[rank] == fetched
    assert np.array_equal(plan.traffic(), traffic)
    window = (range(1, traffic.shape[0]), range(traffic.shape[1] - 1))
    assert np.array_equal(plan.traffic(within=window), traffic[1:, :-1])
    binned = np.add.reduceat(traffic, range(0, traffic.shape[0], 2), axis=0)
    binned = np.add.reduceat(binned, range(0, traffic.shape[1], 3), axis=1)
    assert np.array_equal(plan.traffic(ranks_per_bin=(2, 3)), binned)
    assert plan.bytes_per_rank().tolist() == traffic.sum(axis=0).tolist() == wanted.bytes_per_rank().tolist()


@given(st.data(), st.sampled_from([(), (70_000,), (9, 3000), (5, 40, 700), (3, 4, 9000)]), st.booleans())
def test_byte_ranges_hold_every_wanted_byte_once(data, shape, checksummed):
    offsets = [data.draw(st.integers(0, size - 1)) for size in shape]
    box = pk.Box(offsets, [data.draw(st.integers(1, n - o)) for n, o in zip(shape, offsets, strict=True)])
    chunk = BoxArray.of([pk.Box.whole(shape)], len(shape))
    fetches = Fetches(chunk.sizes, BoxArray.of([box], len(shape)), 4, checksummed)
    fetched = np.zeros(int(np.prod(shape)), dtype=np.int32)
    for _, start, stop in zip(*fetches.ranges(np.array([0])), strict=True):
        fetched[start // 4 : stop // 4] += 1
        block = checksum_block(fetched.nbytes) if checksummed else 4
        assert start % block == 0
        assert stop % block == 0 or stop == fetched.nbytes
    assert fetched.max() == 1
    assert fetched.reshape(shape)[box.slices].all()
    assert fetches.nbytes().tolist() == [fetched.sum() * 4]


def test_the_size_of_checksum_blocks_never_changes():
    sizes = [0, 512 << 10, (512 << 10) + 1, 16 << 20, (16 << 20) + 1, 1 << 40]
    assert [checksum_block(size) >> 10 for size in sizes] == [4, 4, 8, 128, 256, 256]


@pytest.mark.parametrize(("shape", "dims"), [((1001, 257), ("dp",)), ((2, 10_000_001), (None, "dp"))])
def test_four_ranks_read_one_chunk_about_once(shape, dims):
    plan = pk.plan_load({"w": rows(shape, 1)}, pk.Layout(pk.Mesh(dp=4), *dims))
    assert 1 <= plan.bytes_read_per_rank().sum() / plan.bytes_per_rank().sum() < 1.05


def test_one_layout_replicates_tensors_with_too_few_dims():
    mesh = pk.Mesh(tp=2)
    plan = pk.plan_load({"w": rows((4, 4), 2), "b": rows((4,), 2)}, pk.Layout(mesh, None, "tp"))
    assert [spec.layout for spec in plan.target.values()] == [pk.Layout(mesh, None, "tp"), pk.Layout(mesh)]


def test_optimizer_state_follows_its_parameter():
    step = pk.TensorSpec((), "float32", pk.Layout(pk.Mesh(dp=4)))
    moments = {"fc.w": {"exp_avg": rows((12, 2), 4), "step": step}}
    saved = {"model": {"fc.w": rows((12, 2), 4)}, "optim": {"state": moments}, "other": step}
    plan = pk.plan_load(saved, {"model": {"fc.w": rows((12, 2), 3)}})
    assert not plan.problems
    assert dict(plan.target) == {
        "model.fc.w": rows((12, 2), 3),
        "optim.state.fc.w.exp_avg": rows((12, 2), 3),
        "optim.state.fc.w.step": pk.TensorSpec((), "float32", pk.Layout(pk.Mesh(dp=3))),
    }


@pytest.mark.parametrize(
    ("saved", "saved_ties", "read"),
    [
        (["embed", "head"], {"head": "embed"}, ["embed"]),
        (["head"], {}, ["head"]),
        (["embed", "head"], {}, ["embed", "head"]),
    ],
)
def test_a_tie_is_read_once_for_each_stored_tensor(saved, saved_ties, read):
    spec = rows((4,), 1)
    target = pk.ModelSpecs({"embed": spec, "head": spec}, ties={"head": "embed"})
    plan = pk.plan_load(pk.ModelSpecs(dict.fromkeys(saved, spec), ties=saved_ties), target)
    assert ([item.name for item in plan.reads(0)], plan.problems) == (read, [])
    assert transfer_of(plan, "embed") is transfer_of(plan, "head")


def test_every_problem_is_listed_with_near_misses():
    spec = rows((4,), 2)
    saved = dict.fromkeys(["module.a", "layer.weigth", "long", "narrow", "wide"], spec)
    target = {"a": spec, "layer.weight": spec, "long": rows((5,), 2)}
    target |= {"narrow": rows((4,), 2, "bfloat16"), "wide": rows((4,), 2, "float64")}
    plan = pk.plan_load(saved, target)
    assert [problem[:2] for problem in plan.problems] == [
        ("shape", "long"),
        ("dtype", "narrow"),
        ("missing", "a"),
        ("missing", "layer.weight"),
        ("unexpected", "module.a"),
        ("unexpected", "layer.weigth"),
    ]
    assert [read.name for read in plan.reads(0)] == ["wide"]
    assert "6 problems" in repr(plan)
    with pytest.raises(pk.CheckpointError, match=r"(?s)cast=True.*mean 'module.a'.*mean 'layer.weigth'"):
        plan.check()
    assert [read.name for read in pk.plan_load(saved, target, cast=True).reads(0)] == ["narrow", "wide"]


def test_tables():
    plan = pk.plan_load({"a": rows((120,), 4), "b": rows((120,), 4)}, pk.Layout(pk.Mesh(dp=3), "dp"))
    assert len(plan.to_frame()) == 12
    first = plan.to_frame(rank=1).iloc[0].tolist()
    assert first == [1, "a", 1, "[30:60]", "[40:80]", (10,), (0,), (20,), 80, 120]
    assert plan.to_frame(by="rank").values.tolist() == [[4, 320, 480]] * 3
    assert plan.to_frame(by="tensor").values.tolist() == [[6, 480, 720]] * 2


def test_planning_imports_no_torch():
    code = (
        "import sys, parakit as pk; layout = pk.Layout(pk.Mesh(dp=2), 'dp');"
        "pk.plan_load({'w': pk.TensorSpec((4,), 'int8', layout)}, layout).reads(0);"
        "sys.exit(bool({'torch', 'pandas', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_a_mesh_as_the_target_gets_the_layout_to_use():
    saved = {"w": pk.TensorSpec((4,), "float32", pk.Layout(pk.Mesh(dp=2)))}
    with pytest.raises(pk.ShardingError, match=r"pk.Layout\(pk.Mesh\(dp=3\), 'dp'\)"):
        pk.plan_load(saved, pk.Mesh(dp=3))
