import pickle

import pytest

import parakit as pk


def test_ranks_fill_a_mesh_in_row_major_order():
    mesh = pk.Mesh(pp=2, dp=3, tp=2)
    assert mesh.coordinate(7) == {"pp": 1, "dp": 0, "tp": 1}
    assert mesh.groups("dp")[:2] == ((0, 2, 4), (1, 3, 5))
    assert mesh.groups(("tp", "pp"))[0] == (0, 6, 1, 7)
    assert mesh.to_frame().loc[7].to_dict() == mesh.coordinate(7)


def test_a_mesh_takes_any_order_and_subset():
    mesh = pk.Mesh(dp=2, tp=2).with_ranks([7, 2, 5, 0])
    assert mesh.coordinate(5) == {"dp": 1, "tp": 0}
    assert (mesh.size, mesh.world_size, 1 in mesh) == (4, 8, False)


def test_meshes_are_values():
    mesh = pk.Mesh(dp=2, tp=2)
    assert mesh == mesh.with_ranks(range(4)) == pickle.loads(pickle.dumps(mesh))
    assert len({mesh, pk.Mesh(dp=2, tp=2), pk.Mesh(tp=2, dp=2), mesh.with_ranks([1, 0, 2, 3])}) == 3


@pytest.mark.parametrize("mesh", [pk.Mesh(dp=2), pk.Mesh({"a b": 2}), pk.Mesh(tp=2).with_ranks([3, 1])])
def test_a_repr_is_the_code_that_makes_the_mesh(mesh):
    assert eval(repr(mesh), {"Mesh": pk.Mesh}) == mesh


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pk.Mesh(), "at least one axis"),
        (lambda: pk.Mesh((2, 2)), "need names"),
        (lambda: pk.Mesh(2, 2), r"need names.*not Mesh\(2, 2\)"),
        (lambda: pk.Mesh(dp=0), "at least 1, not 0"),
        (lambda: pk.Mesh(dp=2.0), "not 2.0"),
        (lambda: pk.Mesh(dp=True), "not True"),
        (lambda: pk.Mesh(dp=2).with_ranks([0]), "2 places, but 1 ranks"),
        (lambda: pk.Mesh(dp=2).with_ranks([1, 1]), "rank 1 came more than once"),
        (lambda: pk.Mesh(dp=2).with_ranks([0, -1]), "negative"),
        (lambda: pk.Mesh(dp=2).coordinate(2), "Rank 2 is not in"),
        (lambda: pk.Mesh(dp=2).groups("tp"), "Its axes are: 'dp'"),
    ],
)
def test_a_bad_mesh_is_explained(make, message):
    with pytest.raises(pk.ShardingError, match=message):
        make()
