"""Traced conversions give, box by box, what running them on whole tensors gives."""

import pytest
import torch
from safetensors.torch import save_file

import parakit as pk
from parakit.checkpoint.formats.checkpoint import Checkpoint
from parakit.checkpoint.formats.converted.reader import ConvertedCheckpoint
from parakit.checkpoint.opening import open_backend
from parakit.integrations.transformers.mapping import recipes_of
from tests.checkpoint.foreign.support import count_reads

STORED = {name: torch.arange(24.0).reshape(6, 4) + 100 * n for n, name in enumerate("abc")}


def write_in_place(a, b, c):
    joined = torch.cat([a, b])
    joined[3:5] = c[:2]
    return joined


def write_into_new(a, b, c):
    new = torch.zeros(6, 4, device=a.device)
    new[:, 1] = b[:, 2]
    return new


MOVED = {
    "transpose": lambda a, b, c: a.t().contiguous(),
    "rows": lambda a, b, c: a.chunk(3)[1],
    "columns": lambda a, b, c: a.split([1, 3], dim=-1)[1],
    "slice": lambda a, b, c: a[-4:-1, 1:],
    "element": lambda a, b, c: a[-1, 2],
    "experts": lambda a, b, c: torch.cat([torch.stack([a, b]), torch.stack([c, a])], dim=1),
    "stack last": lambda a, b, c: torch.stack([a, b, c], dim=-1),
    "permute": lambda a, b, c: torch.stack([a, b, c]).permute(2, 0, 1)[1:3],
    "unbind": lambda a, b, c: torch.stack([a, b]).transpose(-1, 0).unbind(1)[4],
    "ones come and go": lambda a, b, c: torch.cat([a, b], 1)[None, 2:3].squeeze(1).unsqueeze(-1),
}
COMPUTED = {
    "interleave": lambda a, b, c: a.reshape(3, 2, 4).transpose(0, 1).reshape(6, 4),
    "same sizes in another order": lambda a, b, c: a.reshape(4, 6),
    "step": lambda a, b, c: a[::2],
    "arithmetic": lambda a, b, c: torch.cat([a, 2 * b]),
    "padding": lambda a, b, c: torch.cat([a, a.new_zeros(2, 4)]),
    "there and back": lambda a, b, c: (a / 7).half().float(),
    "write in place": write_in_place,
    "write into new": write_into_new,
}


@pytest.fixture(scope="module", params=["safetensors", "chunks"])
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    save_file(STORED, folder / "x.safetensors")
    if request.param == "safetensors":
        return folder / "x.safetensors"
    return pk.convert(
        folder / "x.safetensors", folder / "cut", layout=pk.Layout(pk.Mesh(dp=3), None, "dp")
    ).path


def converted(source, function):
    stored = open_backend(source)

    def convert(tensors):
        return {"out": function(*(tensors.get(name, STORED[name]) for name in STORED))}

    return Checkpoint(ConvertedCheckpoint(stored, recipes_of(convert, stored.tensors, None)))


@pytest.mark.parametrize("name", [*MOVED, *COMPUTED])
def test_every_share_has_the_right_values(source, name):
    function = (MOVED | COMPUTED)[name]
    checkpoint, expected = converted(source, function), function(*STORED.values())
    assert torch.equal(pk.load(checkpoint)["out"], expected)
    for dim in range(expected.ndim):
        layout = pk.Layout(pk.Mesh(dp=3), *[None] * dim, "dp")
        for box in (box for rank in range(3) for box in layout.boxes(expected.shape, rank)):
            assert torch.equal(checkpoint.read("out", box=box), expected[box.slices])


@pytest.mark.parametrize("name", MOVED)
def test_one_element_of_a_moved_tensor_costs_one_element(tmp_path, monkeypatch, name):
    save_file(STORED, tmp_path / "x.safetensors")
    checkpoint = converted(tmp_path / "x.safetensors", MOVED[name])
    shape = checkpoint.tensors["out"].shape
    reads = count_reads(monkeypatch)
    checkpoint.read("out", box=pk.Box([size - 1 for size in shape], [1] * len(shape)))
    assert reads == [4]
