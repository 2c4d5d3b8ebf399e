import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import parakit as pk

Pair = namedtuple("Pair", "tensor label")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor
    label: str = dataclasses.field(init=False, default="x")


def first(container):
    return next(iter(container))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        *[(lambda t, k=kind: k({"a": t}), lambda c: c["a"]) for kind in (dict, OrderedDict, UserDict)],
        (lambda t: MappingProxyType({"a": t}), lambda c: c["a"]),
        (lambda t: defaultdict(list, a=t), lambda c: c["a"] if c["new"] == [] else None),
        *[(lambda t, k=kind: k([t]), first) for kind in (list, tuple, set, frozenset, deque)],
        (lambda t: Pair(t, "x"), lambda c: c.tensor),
        (Record, lambda c: c.tensor),
        (lambda t: t.view(1, 2).max(0), lambda c: c.values),
        (lambda t: pack_sequence([t[:1], t], enforce_sorted=False), lambda c: unpack_sequence(c)[1]),
    ],
)
def test_apply_to_tensors_keeps_the_container(wrap, unwrap):
    nested = {"outer": [wrap(torch.ones(2)), "text", None]}
    result = pk.apply_to_tensors(lambda tensor: tensor * 3, nested)
    assert type(result["outer"][0]) is type(nested["outer"][0])
    assert result["outer"][1:] == ["text", None]
    assert unwrap(result["outer"][0]).tolist() == [3, 3]
    assert unwrap(nested["outer"][0]).tolist() == [1, 1]

    def clear(tensor):
        tensor.zero_()

    assert unwrap(pk.apply_to_tensors(clear, nested)["outer"][0]).tolist() == [0, 0]


def test_apply_to_tensors_takes_a_repeated_container_but_refuses_a_cycle():
    inner = [torch.ones(())]
    assert pk.apply_to_tensors(int, [inner, inner]) == [[1], [1]]
    inner.append(inner)
    with pytest.raises(pk.ShardingError, match="contains itself"):
        pk.apply_to_tensors(int, inner)


def test_replace_prefix_round_trips_with_order_and_module_versions():
    state = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1)).state_dict()
    wrapped = pk.replace_prefix(state, "", "module.")
    assert list(wrapped) == [f"module.{key}" for key in state]
    back = pk.replace_prefix(wrapped, "module.", "")
    assert list(back.items()) == list(state.items())
    assert back._metadata == state._metadata
    assert list(pk.replace_prefix({"a.x": 1, "a.a.x": 2, 3: 3}, "a.", "a.a.")) == ["a.a.x", "a.a.a.x", 3]


def test_replace_prefix_refuses_a_collision():
    state = {"module.w": 1, "w": 2}
    with pytest.raises(pk.ShardingError, match=r"both 'module\.w' and 'w'"):
        pk.replace_prefix(state, "module.", "")
    assert state == {"module.w": 1, "w": 2}
