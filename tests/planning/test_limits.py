import pytest

import parakit as pk

SAVED = {"w": pk.TensorSpec((8,), "float32", pk.Layout(pk.Mesh(dp=2), "dp"))}


@pytest.mark.parametrize(
    "layout",
    [
        pk.Layout(pk.Mesh(dp=10**10), "dp"),
        pk.Layout(pk.Mesh(dp=10**5, tp=10**5)),
        pk.Layout(pk.Mesh(dp=10**30), "dp"),
        pk.Layout(pk.Mesh(dp=2).with_ranks([0, 10**10]), "dp"),
        pk.Layout.from_boxes({10**10: [pk.Box((0,), (8,))]}),
    ],
    ids=repr,
)
@pytest.mark.parametrize(
    "use",
    [
        lambda spec: pk.plan_load(SAVED, spec.layout),
        lambda spec: pk.plan_save({"w": spec}),
        lambda spec: pk.explore(SAVED).set_mesh(spec.layout.mesh),
        lambda spec: spec.bytes_per_rank(),
    ],
    ids=["load", "save", "explore", "bytes"],
)
def test_a_world_too_large_to_plan_for_is_refused_with_the_limit(layout, use):
    with pytest.raises(pk.ShardingError, match="ranks, and the limit is 16,777,216"):
        use(pk.TensorSpec((8,), "float32", layout))


@pytest.mark.parametrize(
    "use",
    [
        lambda mesh: mesh.ranks,
        lambda mesh: mesh.groups("dp"),
        lambda mesh: mesh.to_frame(),
        lambda mesh: pk.show(mesh),
        lambda mesh: pk.show(pk.Layout(mesh, "dp")),
    ],
)
def test_the_ranks_of_such_a_mesh_are_never_listed(use):
    with pytest.raises(pk.ShardingError, match="10,000,000,000 ranks, and the limit is 16,777,216"):
        use(pk.Mesh(dp=10**10))


def test_many_problems_make_a_short_message_and_are_all_on_the_error():
    plan = pk.plan_load(SAVED, {"w": SAVED["w"]} | {f"v{n}": SAVED["w"] for n in range(1000)})
    with pytest.raises(pk.CheckpointError, match="and 960 more") as raised:
        plan.check()
    assert len(str(raised.value).splitlines()) == 42
    assert raised.value.problems == [f"missing: 'v{n}' is not in the checkpoint" for n in range(1000)]
