import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import parakit as pk
from parakit.geometry.box_array import BoxArray, overlaps
from parakit.geometry.dtypes import ITEMSIZES, is_lossless
from parakit.geometry.shards import shards_under
from tests.strategies import layouts, regular_layouts, shapes

MESH = pk.Mesh(dp=2, tp=2)


@given(st.data(), shapes())
def test_distinct_boxes_tile_the_tensor(data, shape):
    layout = data.draw(layouts(shape))
    held = {(box, rank) for rank in range(layout.mesh.world_size + 1) for box in layout.boxes(shape, rank)}
    cover = np.zeros(shape, dtype=int)
    for box in {box for box, _ in held}:
        assert cover[box.slices].size == box.numel > 0
        cover[box.slices] += 1
    assert (cover == 1).all()
    shards = shards_under(layout, shape)
    assert held == {(box, rank) for i, box in enumerate(shards.boxes) for rank in shards.holders(i)}


@given(st.data(), shapes())
def test_dims_are_split_as_torch_chunk_splits_them(data, shape):
    layout = data.draw(regular_layouts(len(shape)))
    whole = torch.arange(int(np.prod(shape))).reshape(shape)
    for rank in layout.mesh.ranks:
        piece = whole
        for dim, axes in enumerate(layout.dims):
            for axis in axes:
                pieces = piece.chunk(layout.mesh.axis_size(axis), dim)
                place = layout.mesh.coordinate(rank)[axis]
                piece = pieces[place] if place < len(pieces) else piece.narrow(dim, 0, 0)
        assert torch.equal(whole[layout.local_box(shape, rank).slices], piece)
        assert len(layout.boxes(shape, rank)) == (piece.numel() > 0)


@given(st.data(), st.integers(0, 3))
def test_overlaps_agree_with_trying_every_pair(data, ndim):
    corner = st.tuples(*[st.integers(0, 4)] * ndim)
    first, second = (data.draw(st.lists(st.builds(pk.Box, corner, corner), max_size=6)) for _ in range(2))
    left, right, shared = overlaps(BoxArray.of(first, ndim), BoxArray.of(second, ndim))
    pairs = [(i, j, a.intersect(b)) for j, b in enumerate(second) for i, a in enumerate(first)]
    assert list(zip(left, right, shared, strict=True)) == [pair for pair in pairs if pair[2]]


def test_layouts_are_values():
    assert pk.Layout(MESH, "dp", None) == pk.Layout(MESH, ("dp",)) != pk.Layout(MESH, None, "dp")
    assert pk.Layout(MESH, ("tp", "dp")) != pk.Layout(MESH, ("dp", "tp"))
    for layout in (pk.Layout(MESH, None, ("tp", "dp")), pk.Layout.from_boxes({2: [pk.Box((0,), (3,))]})):
        again = eval(repr(layout), {"Mesh": pk.Mesh, "Layout": pk.Layout, "Box": pk.Box})
        assert (again, hash(again)) == (layout, hash(layout))


def test_tables():
    layout = pk.Layout(MESH, ("tp", "dp"))
    assert layout.to_frame()["piece of dim 0"].tolist() == [0, 2, 1, 3]
    frame = pk.TensorSpec((10, 6), "bfloat16", layout).to_frame()
    assert frame["offsets"].tolist() == [(0, 0), (5, 0), (3, 0), (8, 0)]
    assert frame["bytes"].tolist() == [36, 36, 24, 24]


def test_dtypes_agree_with_torch():
    assert {name: getattr(torch, name).itemsize for name in ITEMSIZES} == ITEMSIZES
    given_as = ("float32", torch.float32, np.float32, np.dtype("float32"))
    assert {pk.TensorSpec((), dtype, pk.Layout(MESH)).dtype for dtype in given_as} == {"float32"}


def test_a_widening_keeps_every_value():
    for source, target in itertools.permutations(ITEMSIZES, 2):
        if is_lossless(source, target) and ITEMSIZES[source] <= 2:
            values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(getattr(torch, source))
            widened = values.to(getattr(torch, target))
            torch.testing.assert_close(widened.double(), values.double(), rtol=0, atol=0, equal_nan=True)
    assert not is_lossless("float16", "bfloat16")
    assert not is_lossless("int8", "uint16")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pk.Layout(MESH, "pp"), "no axis 'pp'"),
        (lambda: pk.Layout(MESH, 0), "no axis 0"),
        (lambda: pk.Layout(MESH, "dp", "dp"), "splits two dims"),
        (lambda: pk.Layout("dp"), "starts with a parakit Mesh"),
        (lambda: pk.Layout(MESH, None, "dp").boxes((4,), 0), "only 1 dim"),
        (lambda: pk.Layout.from_boxes({0: pk.Box((0,), (1,))}), "a list of Box"),
        (lambda: pk.Layout.from_boxes({0: [pk.Box((0,), (1,))], 1: [pk.Box((), ())]}), "same number"),
        (lambda: pk.Layout.from_boxes({0: [pk.Box((2,), (3,))]}).boxes((4,), 0), "outside the shape"),
        (lambda: pk.Box((0,), (1, 1)), "one offset and one size"),
        (lambda: pk.Box((0.5,), (1,)), "integers"),
        (lambda: pk.TensorSpec((-1,), "int8", pk.Layout(MESH)), "negative"),
        (lambda: pk.TensorSpec((1,), "float", pk.Layout(MESH)), "Unknown dtype"),
        (lambda: pk.TensorSpec((1,), "int8", MESH), "needs a Layout"),
        (lambda: pk.TensorSpec((2**62, 4), "int8", pk.Layout(MESH)), "64 bits"),
        (lambda: pk.TensorSpec((4,), "int8", pk.Layout(MESH, "dp"), partial="dp"), "cannot await"),
    ],
)
def test_bad_geometry_is_explained(make, message):
    with pytest.raises(pk.ShardingError, match=message):
        make()
