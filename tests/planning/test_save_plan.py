import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import parakit as pk
from parakit.planning.chunks import Division, chunks_of
from tests.strategies import layouts, shapes


def replicated(shape, ranks):
    return pk.TensorSpec(shape, "float32", pk.Layout(pk.Mesh(dp=ranks)))


def imbalance(plan):
    return plan.bytes_per_rank().max() / plan.bytes_per_rank().mean()


@given(st.data(), st.lists(shapes(max_size=30), min_size=1, max_size=3))
def test_every_element_is_written_once_by_a_rank_that_holds_it(data, tensor_shapes):
    specs = {
        str(i): pk.TensorSpec(shape, "complex128", data.draw(layouts(shape)))
        for i, shape in enumerate(tensor_shapes)
    }
    plan = pk.plan_save(specs)
    cover = {name: np.zeros(spec.shape, dtype=int) for name, spec in specs.items()}
    for rank, expected_bytes in enumerate(plan.bytes_per_rank()):
        writes = plan.writes(rank)
        for write in writes:
            assert any(box.intersect(write.box) == write.box for box in specs[write.name].boxes(rank))
            assert plan.chunks(write.name).slots[write.chunk] == write.slot
            cover[write.name][write.box.slices] += 1
        assert sum(write.box.numel * 16 for write in writes) == expected_bytes
        assert len({(write.name, write.slot) for write in writes}) == len(writes)
    assert all((counts == 1).all() for counts in cover.values())


@given(
    st.integers(2, 100),
    st.sampled_from([(50_000, 512), (3, 1 << 22), (1, 1 << 23), (64, 64, 64, 64), (9_999_991,), (3,) * 14]),
    st.lists(shapes(max_size=200), max_size=8),
)
def test_a_replicated_model_is_balanced_even_if_mostly_one_tensor(ranks, huge, others):
    specs = {str(i): replicated(shape, ranks) for i, shape in enumerate([*others[:4], huge, *others[4:]])}
    plan = pk.plan_save(specs)
    assert imbalance(plan) <= 1.02
    assert plan.bytes_per_rank().sum() == sum(spec.nbytes for spec in specs.values())
    assert sum(len(division.cuts) for division in plan.divisions.values()) < ranks


def test_partly_replicated_layouts_are_balanced_together():
    mesh = pk.Mesh(replica=3, dp=2, tp=2)
    dims = [("dp",), (("tp", "dp"),), ("dp", "tp"), (), (("replica", "dp", "tp"),)]
    specs = {
        f"{layer}.{kind}": pk.TensorSpec((1001, 300), "float32", pk.Layout(mesh, *dims[kind]))
        for layer in range(3)
        for kind in range(len(dims))
    }
    assert imbalance(pk.plan_save(specs)) <= 1.02


def test_replicas_make_up_for_a_rank_with_data_of_its_own():
    own = pk.TensorSpec((1000, 100), "float32", pk.Layout(pk.Mesh(dp=1)))
    plan = pk.plan_save({"own": own, "shared": replicated((3000, 100), 4)})
    assert plan.bytes_per_rank().tolist() == [400_000] * 4


def test_an_ordinary_model_needs_one_file_a_rank():
    plan = pk.plan_save({str(i): replicated((1536, 576), 7) for i in range(10)})
    assert {write.slot for rank in range(7) for write in plan.writes(rank)} == {0}


def test_buffers_come_whole_from_the_lowest_rank_and_ties_are_written_once():
    spec = pk.TensorSpec((4096, 8), "float32", pk.Layout(pk.Mesh(dp=2).with_ranks([3, 1])))
    model = pk.ModelSpecs(
        {"mean": spec, "embed": spec, "head": spec}, ties={"head": "embed"}, buffers=["mean"]
    )
    plan = pk.plan_save({"model": model})
    assert plan.to_frame()[["rank", "name"]].values.tolist() == [[1, "model.mean"], [3, "model.embed"]]
    assert plan.to_frame(by="rank")["bytes_held"].tolist() == [0, 2 * spec.nbytes, 0, 2 * spec.nbytes]
    assert plan.to_frame(by="tensor")["chunks"].to_dict() == {"model.mean": 1, "model.embed": 1}


@pytest.mark.parametrize(
    ("second", "message"), [((3, 5), r"overlap in \[3:4\]"), ((5, 3), "gap"), ((3, 4), "overlap")]
)
def test_boxes_that_overlap_or_leave_a_gap_are_refused(second, message):
    layout = pk.Layout.from_boxes({0: [pk.Box((0,), (4,))], 1: [pk.Box(second[:1], second[1:])]})
    with pytest.raises(pk.CheckpointError, match=f"'w'.*{message}"):
        pk.plan_save({"w": pk.TensorSpec((8,), "int8", layout)})


def test_what_a_stored_division_means_never_changes():
    chunks = chunks_of(pk.Layout(pk.Mesh(replica=2, dp=2), "dp"), (5, 4), Division((1, 0), (6,)))
    assert [(str(box), rank) for box, rank in zip(chunks.boxes, chunks.ranks, strict=True)] == [
        ("[0:1, 0:4]", 2),
        ("[1:2, 0:2]", 2),
        ("[1:2, 2:4]", 0),
        ("[2:3, 0:4]", 0),
        ("[3:4, 0:4]", 3),
        ("[4:5, 0:2]", 3),
        ("[4:5, 2:4]", 1),
    ]


@pytest.mark.parametrize(
    "division", [Division((0, 1), (8,)), Division((0,), (2,)), Division((-1,)), Division(())]
)
def test_a_division_that_does_not_fit_is_refused(division):
    with pytest.raises(pk.CheckpointError, match="does not divide"):
        chunks_of(pk.Layout(pk.Mesh(dp=2)), (8,), division)
