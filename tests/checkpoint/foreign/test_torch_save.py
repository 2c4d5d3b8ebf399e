import collections
import datetime
import io
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parakit as pk
from parakit.checkpoint.formats.torch_save import strided
from tests.checkpoint.foreign.support import (
    assert_same,
    awkward_tensors,
    count_reads,
    flip_bit_of,
    noise,
    same_bits,
)


class Touch:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_state_comes_back(tmp_path, options):
    tensors = awkward_tensors()
    if not options.get("_use_new_zipfile_serialization", True):
        del tensors["fp8"]
    values = {
        "numbers": [1, 2**80, -0.5, 1j, True, None],
        "text": ("é", b"\x00\xff", b"", bytearray(b"ab"), Path("a/b")),
        "sets": [{1, 2}, frozenset("x"), range(2, 9, 3)],
        "counted": collections.Counter({25: 1}),
        "queue": collections.deque([1, 2], 5),
        "lists": collections.defaultdict(list, {3: [4]}),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1)],
        "time": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        "numpy": [np.float32(1.5), np.int64(7), np.str_("x")],
    }
    state = {"model": collections.OrderedDict(tensors), "pair": (noise(2), 3), **values}
    torch.save({**state, "array": np.arange(6, dtype=">i4").reshape(2, 3).T}, tmp_path / "a.pt", **options)
    loaded = pk.load(tmp_path / "a.pt")
    assert loaded.pop("array").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert_same(loaded, state)
    assert (loaded["queue"].maxlen, loaded["lists"].default_factory) == (5, list)
    assert type(loaded["counted"]) is collections.Counter


@settings(max_examples=80)
@given(st.data())
def test_any_box_of_any_view(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 6), max_size=4))
    strides = [data.draw(st.sampled_from([0, 1, 2, 7, 40, 1100])) for _ in shape]
    view = torch.arange(30_000, dtype=torch.int32).as_strided(shape, strides, data.draw(st.integers(0, 99)))
    offsets = [data.draw(st.integers(0, size - 1)) for size in shape]
    box = pk.Box(
        offsets, [data.draw(st.integers(1, size - at)) for size, at in zip(shape, offsets, strict=True)]
    )
    path = tmp_path_factory.getbasetemp() / "view.pt"
    torch.save({"v": view}, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strided, "WINDOW", data.draw(st.sampled_from([12, 200, 1 << 20])))
        assert torch.equal(pk.open_checkpoint(path).read("v", box=box), view[box.slices])


def test_large_transposed_tensor(tmp_path, monkeypatch):
    torch.save({"w": (w := noise(100, 4096).T)}, tmp_path / "a.pt")
    assert torch.equal(pk.load(tmp_path / "a.pt")["w"], w)
    assert torch.equal(pk.load(tmp_path / "a.pt", {"w": torch.zeros(4096, 100).double()})["w"], w.double())
    reads = count_reads(monkeypatch)
    for box in pk.Box((1024, 0), (1024, 100)), pk.Box((0, 25), (4096, 25)):
        reads.clear()
        assert torch.equal(pk.open_checkpoint(tmp_path / "a.pt").read("w", box=box), w[box.slices])
        assert sum(reads) < w.nbytes / 4 + 4096


def test_lazy_conjugates_and_negations(tmp_path):
    z = torch.complex(noise(3, 2), noise(3, 2, seed=1))
    state = {"conj": z.conj(), "neg": z.conj().imag, "z": z}
    torch.save({name: tensor for name, tensor in state.items() if name != "neg"}, tmp_path / "a.pt")
    torch.save({"neg": state["neg"]}, tmp_path / "b.pt")
    assert_same(pk.load(tmp_path / "a.pt") | pk.load(tmp_path / "b.pt"), state)


def test_file_of_a_big_endian_machine(tmp_path, monkeypatch):
    state = {"f": noise(3, 2), "z": torch.complex(noise(2), noise(2, seed=1)), "i": torch.arange(4)}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        torch.save(
            {name: torch.from_numpy(t.numpy().byteswap()) for name, t in state.items()}, tmp_path / "a.pt"
        )
    assert_same(pk.load(tmp_path / "a.pt"), state)


def test_only_equal_views_are_ties(tmp_path):
    w = noise(4, 4)
    state = {"a": torch.nn.Parameter(w), "b": w, "t": w.T, "rows": w[2:], "x.y": w + 1, "x": {"y": w + 2}}
    torch.save(state, tmp_path / "a.pt")
    assert pk.open_checkpoint(tmp_path / "a.pt").ties == {"b": "a"}
    assert_same(pk.load(tmp_path / "a.pt"), {**state, "a": w})


def test_roots_that_are_no_dict(tmp_path):
    torch.save(noise(2), tmp_path / "tensor.pt")
    torch.save([noise(2), 5], tmp_path / "list.pt")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    assert_same(pk.load(tmp_path / "tensor.pt"), {"tensor": noise(2)})
    assert_same(pk.load(tmp_path / "list.pt"), {0: noise(2), 1: 5})
    with pytest.raises(pk.CheckpointError, match=r"pickled torch.nn.modules.linear.Linear.*state_dict"):
        pk.open_checkpoint(tmp_path / "module.pt")


def test_reads_only_what_is_wanted(tmp_path, monkeypatch):
    torch.save({"a": noise(512, 512), "b": (b := noise(512, 512, seed=1))}, tmp_path / "a.pt")
    reads = count_reads(monkeypatch)
    assert torch.equal(pk.open_checkpoint(tmp_path / "a.pt").read("b", box=pk.Box((8, 0), (4, 512))), b[8:12])
    assert sum(reads) < 4 * 512 * 4 + 4096


@pytest.mark.parametrize(
    "odd", [Touch, lambda _: noise(2, 2).to_sparse(), lambda _: torch.empty(2, device="meta")]
)
def test_unknown_objects_are_refused_and_never_run(tmp_path, odd):
    torch.save({"w": noise(2), "odd": odd(tmp_path / "ran")}, tmp_path / "a.pt")
    with pytest.raises(
        pk.CheckpointError, match=r"'odd' is a (pickled .*|.* tensor,) and parakit never runs code"
    ):
        pk.load(tmp_path / "a.pt")
    with pytest.raises(pk.CheckpointError, match="exclude='odd'"):
        pk.convert(tmp_path / "a.pt", tmp_path / "out")
    assert_same(pk.load(tmp_path / "a.pt", {"w": torch.zeros(2)}), {"w": noise(2)})
    assert not (tmp_path / "ran").exists()


def with_pickle(data, path):
    saved = io.BytesIO()
    torch.save({"w": noise(4)}, saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, data(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return path


def laughs():
    value = [0]
    for _ in range(60):
        value = [value, value]
    return pickle.dumps({"x": value}, 2)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(lambda _: laughs(), id="unfolds for ever", marks=pytest.mark.slow),
        pytest.param(lambda _: b"\x80\x02Nr\xff\xff\xff\xff.", id="huge memo"),
        pytest.param(lambda _: b"\x80\x04\x8e\xff\xff\xff\xff\xff\x00\x00\x00.", id="huge bytes"),
        pytest.param(
            lambda _: b"\x80\x02c__builtin__\nbytearray\n\x8a\x06\xff\xff\xff\xff\xff\x00\x85R.",
            id="huge call",
        ),
        pytest.param(lambda _: b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".", id="deep"),
        pytest.param(
            lambda _: b"\x80\x02ctorch\nSize\nN}X\x01\x00\x00\x00xK\x01s\x86b.", id="patches a class"
        ),
        pytest.param(lambda real: real.replace(b"K\x00K\x04\x85", b"K\x01K\x04\x85"), id="past its storage"),
    ],
)
def test_bad_pickles_are_errors(tmp_path, data):
    with pytest.raises(pk.CheckpointError, match=r"a\.pt"):
        pk.load(with_pickle(data, tmp_path / "a.pt"))


def test_flipped_bit_names_tensor_and_file(tmp_path):
    torch.save(
        {"ok": noise(9), "w": (w := noise(20, 10, seed=1)), "part": (p := noise(50, seed=2))[10:20]},
        tmp_path / "a.pt",
    )
    flip_bit_of(w, tmp_path)
    with pytest.raises(pk.CheckpointError, match=r"a\.pt is damaged: 'w' fails its CRC"):
        pk.load(tmp_path / "a.pt")
    flip_bit_of(p[10:20], tmp_path)
    with pytest.raises(pk.CheckpointError, match=r"(?s)'w' fails its CRC.*'part' fails its CRC"):
        pk.open_checkpoint(tmp_path / "a.pt").verify()


def test_no_damage_gives_a_wrong_value(tmp_path):
    state, saved = {"w": noise(3, 4).T, "step": 7}, io.BytesIO()
    torch.save(state, saved)
    whole, refused = saved.getvalue(), 0
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(0, len(whole), 5)
    ]
    for data in flipped + [whole[:at] for at in range(0, len(whole), 97)]:
        (tmp_path / "a.pt").write_bytes(data)
        try:
            assert_same(pk.load(tmp_path / "a.pt"), state)
        except pk.CheckpointError:
            refused += 1
    assert refused > 60


def test_file_replaced_after_opening(tmp_path):
    torch.save({"w": noise(4)}, tmp_path / "a.pt")
    checkpoint = pk.open_checkpoint(tmp_path / "a.pt")
    assert same_bits(pickle.loads(pickle.dumps(checkpoint)).read("w"), checkpoint.read("w"))
    torch.save({"v": noise(400), "w": noise(4)}, tmp_path / "a.pt")
    with pytest.raises(pk.CheckpointError, match="has changed since it was opened"):
        checkpoint.read("w")


def test_positional_optimizer_resumes(tmp_path):
    def trained(steps):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2)
        optim = torch.optim.SGD(model.parameters(), lr=0.1 * steps, momentum=0.9)
        for _ in range(steps):
            model(noise(4, 3)).sum().backward()
            optim.step()
        return {"model": model, "optim": optim}

    saved = {key: part.state_dict() for key, part in trained(2).items()}
    torch.save(saved, tmp_path / "a.pt")
    assert_same(
        {key: part.state_dict() for key, part in pk.load(tmp_path / "a.pt", trained(0)).items()}, saved
    )


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused_and_is_no_damage(tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "script.pt")
    with pytest.raises(pk.CheckpointError, match=r"TorchScript program\. Save torch\.jit\.load") as caught:
        pk.open_checkpoint(tmp_path / "script.pt")
    assert type(caught.value) is pk.CheckpointError


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["quantized", "sparse"])
def test_a_tensor_that_is_not_dense_is_never_left_out_unasked(tmp_path, kind):
    dense, path = torch.eye(2), tmp_path / "state.pt"
    odd = dense.to_sparse() if kind == "sparse" else torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)
    torch.save({"model": {"odd": odd, "dense": dense}}, path)
    for state in (None, {"model": {"odd": torch.ones(2, 2)}}):
        with pytest.raises(pk.CheckpointError, match=f"'model.odd' .* {kind} tensor"):
            pk.load(path, state)
    for format in ("parakit", "dcp", "huggingface", "safetensors", "torch"):
        with pytest.raises(pk.CheckpointError, match=f"{kind} tensor.*exclude='model.odd'"):
            pk.convert(path, tmp_path / "out", format=format)
    assert_same(pk.load(path, rename={"model.odd": None}), {"model": {"dense": dense}})


def deflate(state, path):
    torch.save(state, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    return path


def test_a_deflated_zip_reads_as_torch_reads_it(tmp_path):
    large = torch.arange(900_000.0).view(900, 1000)
    path = deflate({**awkward_tensors(), "large": large, "turned": large.T, "step": 3}, tmp_path / "a.pt")
    assert_same(pk.load(path), torch.load(path, weights_only=True))
    checkpoint = pk.open_checkpoint(path)
    for box in pk.Box((800, 10), (50, 20)), pk.Box((3, 0), (2, 1000)):
        assert torch.equal(checkpoint.read("large", box=box), large[box.slices])
    assert checkpoint.verify().checksummed


def test_damage_to_a_deflated_record_is_found(tmp_path):
    path = deflate({"weight": noise(100, 100)}, tmp_path / "a.pt")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(pk.CheckpointError, match=r"damaged|truncated"):
        pk.load(path)
