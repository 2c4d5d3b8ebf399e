import collections
import datetime
import decimal
import enum
import fractions
import random
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parakit as pk
from parakit.checkpoint.tree import tagged_json as values
from parakit.checkpoint.tree.limits import MAX_NESTING
from parakit.geometry.dtypes import ITEMSIZES
from tests.checkpoint.helpers import assert_same, raises

KEYS = (
    st.none() | st.booleans() | st.integers() | st.text(st.characters(), max_size=3) | st.binary(max_size=3)
)
PLAIN = st.recursive(
    KEYS | st.floats() | st.complex_numbers() | st.frozensets(KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
    max_leaves=8,
)


class Colour(enum.Enum):
    RED = 1


class Point(NamedTuple):
    x: int
    y: object


@settings(max_examples=60)
@given(PLAIN)
def test_plain_values_survive_json(value):
    assert_same(values.decode(msgspec.json.decode(msgspec.json.encode(values.encode(value)))), value)


def test_values_keep_their_types(tmp_path):
    state = {
        "numbers": [True, 1, 1.0, -0.0, float("inf"), float("nan"), 2**200, -(2**63), 1 - 2j],
        "text": ["é\0", "\ud800", b"\xff", bytearray(b"a"), {"\ud800": torch.ones(1)}],
        "lookalikes": [{"tensor": "w"}, {"dict": {}}, {"1": 1, 1: "1"}, {(1, "a"): None}],
        "containers": [
            (),
            {3, "a"},
            range(1, 9, 2),
            collections.deque([1], maxlen=4),
            collections.Counter("aab"),
        ],
        "ordered": collections.OrderedDict(b=1, a=2),
        "default": collections.defaultdict(list, a=[1]),
        "torch": [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1"), {torch.int8: 1}],
        "library": [
            Path("a/b"),
            decimal.Decimal("1.10"),
            fractions.Fraction(1, 3),
            datetime.timedelta(-1, 2),
        ],
        "dates": [datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)],
        "scalars": [np.float16(1.5), np.uint64(2**63), np.bool_(True), np.str_(""), np.datetime64("2020-01")],
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.array(2.5),
            np.zeros((0, 3)),
            np.arange(3, dtype=">i4")[::-1],
            np.array(["a", "bcd"]),
            np.array([(1, 2.0)], dtype=[("a", "u1"), ("b", "f8")]),
            np.broadcast_to(np.longlong(3), (2,)),
            np.dtype("float32"),
        ],
        "streams": [random.Random(1).getstate(), np.random.RandomState(1).get_state()],
        "generator": np.random.default_rng(1).bit_generator.state,
        7: "a key that is a number",
    }
    pk.save(tmp_path, state, fsync=False)
    loaded = pk.load(tmp_path)
    assert_same(loaded, state)
    assert_same(pk.load(tmp_path, dict.fromkeys(state)), state)
    assert list(loaded["ordered"]) == ["b", "a"]
    assert loaded["default"]["new"] == []


def test_a_namedtuple_gets_its_class_from_the_template(tmp_path):
    pk.save(tmp_path, {"plain": Point(1, 2), "tensors": Point(3, torch.ones(2))}, fsync=False)
    target = torch.zeros(2)
    state = pk.load(tmp_path, {"plain": Point(0, 0), "tensors": Point(0, target)})
    assert_same(state, {"plain": Point(1, 2), "tensors": Point(3, torch.ones(2))})
    assert state["tensors"].y is target
    assert pk.load(tmp_path)["plain"].y == 2


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(tmp_path):
    state = {}
    for name, size in ITEMSIZES.items():
        raw = torch.randint(2 if name == "bool" else 256, (3, 2 * size), dtype=torch.uint8)
        state[name] = raw.view(getattr(torch, name))
        state[f"{name} scalar"] = raw.clone().view(getattr(torch, name))[1, 1]
    state |= {"transposed": torch.randn(3, 4).T, "conjugate": torch.randn(3, dtype=torch.complex64).conj()}
    state |= {"expanded": torch.arange(3).expand(2, 3), "empty": torch.zeros(0, 4)}
    pk.save(tmp_path, state, fsync=False)
    assert_same(pk.load(tmp_path), state)


def test_names_that_collide_or_are_reserved_get_a_suffix(tmp_path):
    one, two, three, four, five = torch.arange(5.0)
    state = {"a.b": one, "a": {"b": two}, "__metadata__": three, "r@rank0": four}
    pk.save(tmp_path, state | {"r": pk.PerRank(five)}, fsync=False)
    assert set(pk.open_checkpoint(tmp_path).tensors) == {
        "a.b",
        "a.b~1",
        "__metadata__~1",
        "r@rank0~1",
        "r@rank0",
    }
    template = pk.apply_to_tensors(torch.zeros_like, state)
    assert_same(pk.load(tmp_path, template), state)
    assert pk.load(tmp_path)["r"].value == 4


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Colour.RED, "test_values.Colour cannot be stored without pickle"),
        (np.array([None]), "numpy.ndarray cannot be stored"),
        (collections.defaultdict(lambda: 1), "defaultdict cannot be stored"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "meta device"),
        ({torch.ones(1): 1}, "Tensor as a key"),
    ],
)
def test_what_cannot_be_stored_is_named(tmp_path, value, message):
    with raises(rf"'config\.items\.1'.*{message}"):
        pk.save(tmp_path / "c", {"config": {"items": [0, value]}})
    assert not (tmp_path / "c").exists()


def test_pickle_is_opt_in_on_both_sides(tmp_path):
    pk.save(tmp_path, {"colour": Colour.RED, "step": 3}, fsync=False, allow_pickle=True)
    with raises("'colour' is a pickled .*Colour.*allow_pickle=True"):
        pk.load(tmp_path)
    assert pk.load(tmp_path, {"step": 0}) == {"step": 3}
    assert pk.load(tmp_path, allow_pickle=True)["colour"] is Colour.RED


def test_whatever_nesting_can_be_saved_can_be_loaded(tmp_path):
    value = np.float32(1)
    for _ in range(MAX_NESTING - 1):
        value = collections.defaultdict(int, {1: value})
    pk.save(tmp_path / "deep", {"a": value}, fsync=False)
    assert_same(pk.load(tmp_path / "deep"), {"a": value})
    loop = []
    loop.append(loop)
    for too_deep in ([value], loop):
        with raises(f"limit of {MAX_NESTING} levels"):
            pk.save(tmp_path / "deeper", {"a": too_deep})


def test_arguments_in_the_wrong_order_are_explained(tmp_path):
    with raises("first argument must be the path"):
        pk.save({"a": 1}, tmp_path)
    with raises("must be a dict or a module, not a Tensor"):
        pk.save(tmp_path, torch.ones(2))


def test_a_bare_module_that_was_saved_under_a_key_is_told_so(tmp_path):
    pk.save(tmp_path / "saved", {"model": torch.nn.Linear(2, 2)})
    with pytest.raises(pk.CheckpointError, match="saved under a key"):
        pk.load(tmp_path / "saved", torch.nn.Linear(2, 2))
