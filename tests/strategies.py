"""Random meshes and layouts for property tests."""

from hypothesis import strategies as st

import parakit as pk


def shapes(max_dims=3, max_size=13):
    return st.lists(st.integers(0, max_size), max_size=max_dims).map(tuple)


@st.composite
def meshes(draw):
    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    mesh = pk.Mesh(dict(zip("abc", sizes, strict=False)))
    if draw(st.booleans()):
        return mesh
    return mesh.with_ranks(draw(st.permutations(range(mesh.size + 2)))[: mesh.size])


@st.composite
def regular_layouts(draw, ndim):
    mesh = draw(meshes())
    dims = [[] for _ in range(ndim + 1)]  # the last collects the axes that replicate
    for axis in draw(st.permutations(mesh.axis_names)):
        dims[draw(st.integers(0, ndim))].append(axis)
    return pk.Layout(mesh, *dims[:ndim])


@st.composite
def irregular_layouts(draw, shape):
    """Cuts a random box in two, again and again; then gives each box to one rank or more."""
    boxes = [pk.Box.whole(shape)]
    for _ in range(draw(st.integers(0, 6)) if shape else 0):
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        dim = draw(st.integers(0, len(shape) - 1))
        cut = draw(st.integers(0, box.sizes[dim]))
        for start, size in ((0, cut), (cut, box.sizes[dim] - cut)):
            offsets, sizes = list(box.offsets), list(box.sizes)
            offsets[dim], sizes[dim] = offsets[dim] + start, size
            boxes.append(pk.Box(offsets, sizes))
    held = {}
    for box in boxes:
        for rank in draw(st.sets(st.integers(0, 4), min_size=1, max_size=3)):
            held.setdefault(rank, []).append(box)
    return pk.Layout.from_boxes(held)


def layouts(shape):
    return regular_layouts(len(shape)) | irregular_layouts(shape)
