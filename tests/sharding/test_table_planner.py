import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import parakit as pk

MESH = pk.Mesh(dp=4)


def tables(*shapes, kind=nn.EmbeddingBag, **options):
    return nn.ModuleList(
        kind(*shape, _weight=torch.empty(shape, device="meta"), **options) for shape in shapes
    )


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 500), st.integers(1, 200)), min_size=1, max_size=6),
    st.floats(0.2, 1.1),
    st.sampled_from([MESH, pk.Mesh(dp=3).with_ranks([4, 0, 2]), pk.Mesh(dp=2, tp=2)]),
)
def test_a_plan_keeps_its_budget_and_a_refusal_names_one_that_works(shapes, share, mesh):
    model = tables(*shapes)
    budget = share * 4 * sum(rows * columns for rows, columns in shapes)
    try:
        styles = pk.plan_tables(model, mesh, budget, axis="dp")
    except pk.ShardingError as error:
        needed = int(re.search(r"needs ([\d,]+) bytes", str(error))[1].replace(",", ""))
        budget, too_small = needed, budget
        styles = pk.plan_tables(model, mesh, budget, axis="dp")
    else:
        too_small = 0
    assert list(styles) == [str(index) for index in range(len(shapes))]
    assert pk.ShardingPlan(mesh, styles).specs(model).bytes_per_rank().max() <= budget
    assert too_small < budget


def test_only_what_does_not_fit_is_split():
    model = tables((10**9, 16), (10**6, 16), (10**6, 16))
    assert pk.plan_tables(model, MESH, 20e9) == {
        "0": pk.Rowwise("dp"),
        "1": pk.Tablewise(0),
        "2": pk.Tablewise(1),
    }
    assert pk.plan_tables(model, MESH, 70e9)["0"] == pk.Tablewise(0)
    assert pk.plan_tables(model, MESH, 70e9, copies=4)["0"] == pk.Rowwise("dp")
    assert pk.plan_tables(model.requires_grad_(False), MESH, 70e9, copies=4)["0"] == pk.Tablewise(0)


def test_short_wide_and_max_pooled_tables_are_split_by_columns():
    for model in (tables((2, 100), kind=nn.Embedding), tables((100, 128)), tables((100, 4), mode="max")):
        assert pk.plan_tables(model, MESH, model[0].weight.nbytes / 2) == {"0": pk.Colwise("dp")}


def test_ties_are_kept_and_counted_once():
    model = tables((100, 4), (100, 4))
    model[1].weight = model[0].weight
    assert pk.plan_tables(model, MESH, 1600) == {"0": pk.Tablewise(0), "1": pk.Tablewise(0)}
    model.append(nn.Linear(4, 100))[2].weight = model[0].weight
    assert pk.plan_tables(model, MESH, 1600) == {"0": pk.Rowwise("dp"), "1": pk.Rowwise("dp")}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((tables((100, 4)), MESH, 399), "needs 400 bytes a rank"),
        ((tables((100, 4)), MESH, "1GB"), "must be a number"),
        ((tables((100, 4)), pk.Mesh(dp=2, tp=2), 1e9), "with axis="),
        ((nn.Linear(1, 1), MESH, 1e9), "has no nn.Embedding"),
        ((MESH, tables((1, 1)), 1e9), "in this order"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(pk.ShardingError, match=message):
        pk.plan_tables(*call)
