import collections
from dataclasses import astuple

import pytest
import torch

import parakit as pk
from parakit.checkpoint.tools import comparison
from tests.checkpoint.foreign.support import awkward_tensors, noise

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def diff(tmp_path):
    def compare(first, second, **options):
        pk.save(tmp_path / "first", first, overwrite=True, fsync=False)
        torch.save(second, tmp_path / "second.pt")
        return pk.diff(tmp_path / "first", tmp_path / "second.pt", **options)

    return compare


def test_formats_and_layouts_do_not_matter(tmp_path):
    values = {"loss": NAN, "seen": {}, "milestones": collections.Counter({25: 1}), "pair": (noise(2), [1, 2])}
    pk.save(tmp_path / "a", {"model": awkward_tensors(), **values})
    pk.convert(tmp_path / "a", tmp_path / "b", format="dcp", layout=pk.Layout(pk.Mesh(tp=3), None, "tp"))
    assert repr(pk.diff(tmp_path / "a", tmp_path / "b")) == "The same; compared 8 tensors and 3 values."


def test_every_kind_of_difference(diff):
    w = noise(3, 4)
    first = {"same": w, "gone": w + 1, "shape": w + 2, "dtype": w.half(), "step": 1, "kind": 5}
    second = {"same": w, "new": w, "shape": w.T, "dtype": w.half().float(), "step": 2, "kind": w}
    result = diff(first, second)
    assert not result.same
    assert {row.name: row.detail or row.kind for row in result.differences} == {
        "gone": "only in first",
        "shape": "shape (3, 4) against (4, 3)",
        "dtype": "float16 against float32; the values agree",
        "step": "1 against 2",
        "kind": "5 against a tensor",
    }  # "new" is a further name of "same"
    assert diff(first, second, only=["same", "dtype"], check_dtype=False).same
    assert diff({}, {"new": w}).to_frame()[["name", "kind"]].values.tolist() == [["new", "only in second"]]


def test_by_how_much(diff, monkeypatch):
    monkeypatch.setattr(comparison, "_SLAB_ELEMENTS", 7)
    a = torch.full((5, 6), 8.0)
    b = a.clone()
    b[0, 0], b[4, 5] = 10, 7.5
    (row,) = diff({"w": a}, {"w": b}).differences
    assert (row.differing, row.max_abs, row.max_rel) == (2, 2.0, 0.2)
    assert diff({"w": a}, {"w": b}, atol=0.5).differences[0].differing == 1
    assert diff({"w": a}, {"w": b}, rtol=0.2).same
    assert not diff({"w": a}, {"w": b}, rtol=0.19).same


@pytest.mark.parametrize(
    ("a", "b", "dtype", "gap"),
    [
        (2**62, 2**62 + 1, torch.int64, 1),
        (-(2**63), 2**63 - 1, torch.int64, 2.0**64),
        (3, 250, torch.uint8, 247),
        (True, False, torch.bool, 1),
        (1.0, 1.5, torch.bfloat16, 0.5),
        (1.0, 1.5, torch.float8_e5m2, 0.5),
        (3j, 4.0, torch.complex64, 5),
        (0.0, 5e-324, torch.float64, 5e-324),
    ],
)
def test_one_element_of_each_dtype(diff, a, b, dtype, gap):
    (row,) = diff({"w": torch.tensor(a, dtype=dtype)}, {"w": torch.tensor(b, dtype=dtype)}).differences
    assert (row.differing, row.max_abs) == (1, gap)


def test_nan_and_infinity(diff):
    a = torch.tensor([NAN, INF, -INF, 1.0], dtype=torch.bfloat16)
    result = diff({"w": a}, {"w": a})
    assert result.same
    assert [astuple(row) for row in result.non_finite] == [("w", "first", 1, 2), ("w", "second", 1, 2)]
    result = diff(
        {"w": a, "lone": a[:1].clone()}, {"w": torch.tensor([0, INF, INF, NAN]).bfloat16()}, atol=INF
    )
    assert result.differences[0].detail == "3 of 4 elements differ; 3 by NaN or infinity"
    assert ("lone", "first", 1, 0) in map(astuple, result.non_finite)


def test_rename_and_mistakes(diff):
    first, second = {"model": {"w": noise(2)}}, {"w": noise(2)}
    assert diff(first, second, rename={"model.": ""}, only="w").same
    with pytest.raises(pk.CheckpointError, match="matches 'v'"):
        diff(first, second, only="v")
    with pytest.raises(pk.CheckpointError, match="zero or more"):
        diff(first, second, atol=NAN)
    with pytest.raises(TypeError, match=r"\.same"):
        bool(diff(first, second))
