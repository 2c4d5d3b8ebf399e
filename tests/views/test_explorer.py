import base64
import json
import random
import zlib

import pytest

import parakit as pk
from parakit.views.folding import fold
from parakit.views.widget.entries import read_mesh
from tests.views.examples import HOSTILE_NAMES, SMOLLM2, decoder, misfit, oddities, resharding

SQUARE = pk.Mesh(dp=2, tp=2)
SMALL = {**SMOLLM2, "layers": 3}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def explorer():
    return pk.explore(resharding(SQUARE, SQUARE, SMALL))


def run_code(explorer):
    names = {}
    exec(explorer.code, names)
    return names


def target_of(explorer):
    return run_code(explorer)["target"]


def facts_of(plan):
    """Everything that a load does, down to the order of its reads and their files."""
    reads = [(read, plan.file_of(read)) for rank in range(plan.world_size) for read in plan.reads(rank)]
    return list(plan.target.items()), plan.target.ties, plan.problems, reads


def ask(explorer, *question):
    """What the browser would be sent for a question."""
    sent = []
    explorer.send = sent.append
    explorer._reply(explorer, {"id": 0, "question": question, "revision": explorer._opening["revision"]}, [])
    return sent, json.loads(zlib.decompress(base64.b64decode("".join(message["part"] for message in sent))))


def test_a_new_mesh_keeps_the_axes_that_it_has_and_loses_nothing_on_the_way_back(explorer):
    original = explorer.plan
    explorer.set_mesh("3")
    assert explorer.plan.reads(1) == resharding(SQUARE, pk.Mesh(dp=3), SMALL).reads(1)
    explorer.set_mesh("dp = 4 × tp = 3")
    assert explorer.plan.target == decoder(pk.Mesh(dp=4, tp=3), **SMALL)
    explorer.set_mesh(pk.Mesh(fsdp=5))
    assert {spec.layout for spec in explorer.plan.target.values()} == {pk.Layout(pk.Mesh(fsdp=5), "fsdp")}
    explorer.reset()
    assert explorer.plan is original


@pytest.mark.parametrize(("scope", "count"), [("tensor", 1), ("layers", 3), ("all", 30)])
def test_a_layout_applies_to_its_scope_and_the_code_gives_the_same_plan(explorer, scope, count):
    before = explorer.plan.target
    explorer.set_layout(UP, "None, ('dp', 'tp')", scope=scope)
    plan = explorer.plan
    assert sum(spec != before[name] for name, spec in plan.target.items()) == count
    assert plan.target[UP].layout == pk.Layout(SQUARE, None, ("dp", "tp"))
    assert facts_of(run_code(explorer)["plan"]) == facts_of(plan)


@pytest.mark.parametrize("options", [{}, {"cast": True}, {"keys": ["fine"]}, {"cast": True, "keys": ()}])
@pytest.mark.parametrize("mesh", [None, "dp=2"])
def test_the_code_keeps_the_options_of_the_plan(options, mesh):
    explorer = pk.explore(pk.plan_load(misfit().source, misfit().target, **options))
    if mesh:
        explorer.set_mesh(mesh)
    assert facts_of(run_code(explorer)["plan"]) == facts_of(explorer.plan)


def test_the_code_keeps_a_models_key_and_who_writes_which_replica():
    def model(mesh):
        spec = pk.TensorSpec((64, 200), "float32", pk.Layout(mesh, "dp"))
        layer = {"before": spec, "experts": {n: {"w": spec} for n in range(3)}, "mean": spec}
        flat = pk.ModelSpecs.flatten({"layers": dict.fromkeys([0, 1, 10, 2], layer)})
        return pk.ModelSpecs(flat, buffers=["layers.1.mean"])

    other = pk.TensorSpec((8,), "int64", pk.Layout(SQUARE))
    saved = pk.plan_save({"model": model(SQUARE), "other": other}, whole=["other"])
    plan = pk.plan_load(saved, {"model": model(pk.Mesh(dp=3))})
    explorer = pk.explore(plan)
    assert facts_of(run_code(explorer)["plan"]) == facts_of(plan)
    assert explorer.code.count("pk.TensorSpec") == 7
    again = run_code(pk.explore(saved))["plan"]
    assert [again.writes(rank) for rank in range(4)] == [saved.writes(rank) for rank in range(4)]


def test_a_layout_edit_survives_a_mesh_that_lacks_its_axes(explorer):
    explorer.set_layout(UP, "None, (dp, tp)")
    edited = explorer.plan.target
    for other, layout in [(pk.Mesh(dp=3), (None, "dp")), (pk.Mesh(fsdp=2), ("fsdp",))]:
        explorer.set_mesh(other)
        assert explorer.plan.target[UP].layout == pk.Layout(other, *layout)
    explorer.set_mesh(SQUARE)
    assert explorer.plan.target == edited


@pytest.mark.parametrize(
    "text",
    [
        "dp=2 x tp=3",
        "dp=2xtp=3",
        "dp = 2 X tp = 3",
        "dp=2 * tp=3",
        "dp=2; tp=3",
        "{'dp': 2, 'tp': 3}",
        "pk.Mesh(dp=2, tp=3)",
    ],
)
def test_a_mesh_may_be_typed_in_any_usual_way(text):
    assert read_mesh(text) == pk.Mesh(dp=2, tp=3)


def test_an_axis_may_be_named_x():
    assert read_mesh("y=2 x x=3 xs=4") == pk.Mesh(y=2, x=3, xs=4)


@pytest.mark.parametrize("name", ["new_name", "grown", "narrowed", "old_name"])
def test_a_figure_says_that_nothing_is_read_of_a_tensor_with_a_problem(name):
    assert "; nothing is read" in str(pk.show(misfit(), tensor=name, rank=1, display=False))
    assert "nothing is read" not in str(pk.show(misfit(), tensor="fine", rank=1, display=False))


def test_ties_and_optimizer_state_follow_an_edited_layout():
    specs = decoder(SQUARE, **SMALL)
    specs["moment"], specs["step"] = specs["lm_head.weight"], pk.TensorSpec((), "float32", pk.Layout(SQUARE))
    saved = pk.plan_save(specs)
    saved.follows = dict.fromkeys(["moment", "step"], "model.embed_tokens.weight")
    explorer = pk.explore(saved)
    explorer.set_layout("lm_head.weight", pk.Layout(SQUARE, None, "tp"))
    changed = {name for name, spec in explorer.plan.target.items() if spec != specs[name]}
    assert changed == {"lm_head.weight", "model.embed_tokens.weight", "moment"}


def test_an_edit_keeps_what_the_plan_allowed_and_what_it_refused():
    plan = misfit()
    explorer = pk.explore(pk.plan_load(plan.source, plan.target, cast=True))
    explorer.set_mesh("dp=2")
    assert {problem.kind for problem in explorer.plan.problems} == {"shape", "missing", "unexpected"}
    assert {read.name for read in explorer.plan.reads(0)} == {"fine", "narrowed"}


def test_the_code_holds_any_names_meshes_and_layouts():
    specs = oddities()
    odd_mesh = pk.TensorSpec((4,), "int8", pk.Layout(pk.Mesh({"class": 2, "a b": 1}), "class"))
    specs |= {f"{name}.{n}.{m}": odd_mesh for name in HOSTILE_NAMES for n in (0, 1, 5) for m in (2, 3)}
    specs |= dict.fromkeys(["gap.0.0", "gap.1.1", "gap.01.1"], odd_mesh)
    specs |= {f"{i}.{j}.{k}.{n}.{{x}}": odd_mesh for i in "01" for j in "01" for k in "01" for n in "01"}
    assert list(target_of(pk.explore(specs)).items()) == list(specs.items())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda it: it.set_mesh("dp=two"), "'dp=two' is not an axis with a size"),
        (lambda it: it.set_mesh(""), "Write a mesh like this"),
        (lambda it: it.set_mesh("dp=2, dp=2"), "comes twice"),
        (lambda it: it.set_mesh("dp=-1"), "at least 1"),
        (lambda it: it.set_mesh("dp=99999999999"), "may have 131,072"),
        (lambda it: it.set_mesh(4), "Expected a Mesh"),
        (lambda it: it.set_layout(UP, "(dp, tp"), "Cannot read the layout"),
        (lambda it: it.set_layout(UP, "dp, dp"), "splits two dims"),
        (lambda it: it.set_layout(UP, "None, None, dp"), "has only 2 dims"),
        (lambda it: it.set_layout(UP, "dp", scope="some"), "scope='some' is unknown"),
        (lambda it: setattr(it, "plan", 3), "Cannot draw a value of type int"),
        (lambda it: setattr(it, "plan", SQUARE), "a Mesh has none. Draw it with pk.show"),
        (lambda it: setattr(it, "plan", {}), "has no tensors"),
        (lambda it: setattr(it, "selection", {"ranks": 1}), "A selection is a name"),
        (lambda it: setattr(it, "selection", {"rank": 4}), "Rank 4 is not in"),
        (lambda it: setattr(it, "selection", {"box": 9}), "box cannot be 9"),
        (lambda it: setattr(it, "selection", {"box": 0, "rank": 3}), "does not have shard 0"),
        (lambda it: setattr(it, "selection", {"rank": 0, "side": "saved"}), "'chunk' or 'shard'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(explorer, edit, message):
    before = explorer.plan, explorer.selection, explorer.code
    with pytest.raises(pk.ShardingError, match=message):
        edit(explorer)
    assert (explorer.plan, explorer.selection, explorer.code) == before


def test_an_edit_that_would_fill_the_memory_is_refused():
    mesh = pk.Mesh(dp=4096)
    explorer = pk.explore({"w": pk.TensorSpec((4096, 4096), "float32", pk.Layout(mesh, "dp"))})
    with pytest.raises(pk.ShardingError, match="16,777,216 different pieces"):
        explorer.set_layout("w", "None, dp")


def test_the_selection_survives_an_edit_as_far_as_it_can(explorer):
    heard = []
    explorer.observe(lambda change: heard.append(change.new), "selection")
    explorer.selection = {"tensor": "1.mlp.up_proj.weight", "box": 2}
    explorer.set_mesh("dp=2")
    explorer.set_mesh("dp=1")
    assert [tuple(selection.values()) for selection in heard] == [
        (UP, "shard", 1, 2),
        (UP, "shard", 1, None),
        (UP, None, None, None),
    ]


def test_a_rank_can_be_selected_from_the_start():
    explorer = pk.explore(resharding(SQUARE, SQUARE, SMALL), tensor=UP, rank=2)
    assert explorer.selection == {"tensor": UP, "side": "shard", "rank": 2, "box": None}


def test_equal_specs_in_another_order_are_drawn_anew():
    specs = oddities()
    explorer = pk.explore(specs)
    explorer.plan = dict(reversed(specs.items()))
    overview = json.loads(zlib.decompress(base64.b64decode(explorer._opening["answers"]["overview"])))
    assert len(overview["folds"]) == len(specs)
    for folded in overview["folds"]:
        _, scene = ask(explorer, "scene", folded["scenes"][0])
        assert tuple(scene["sides"][0]["shape"]) == specs[folded["names"][0]].shape


def test_the_table_has_the_bytes_of_the_plan(explorer):
    explorer.set_mesh("dp=3, tp=2")
    expected = explorer.plan.to_frame(by="tensor")
    table = explorer.to_frame().loc[expected.index]
    assert (
        table[["bytes_needed", "bytes_read"]].to_numpy().tolist()
        == expected[["bytes", "bytes_read"]].to_numpy().tolist()
    )


def test_an_answer_of_any_size_goes_in_messages_under_2_mb():
    spec, noise = oddities()["uneven"], random.Random(0)
    names = [noise.randbytes(1000).hex() for _ in range(1300)]
    explorer = pk.explore(dict.fromkeys(names, spec))
    sent, overview = ask(explorer, "overview")
    assert [folded["names"] for folded in overview["folds"]] == [[name] for name in names]
    sizes = [len(json.dumps(message)) for message in (explorer.get_state(), *sent)]
    assert max(sizes) < 2_000_000 < sum(sizes)


def test_layers_fold_only_with_their_like():
    kinds = {f"layers.{n}.w": n < 3 for n in range(5)} | {"layers.0.experts.0": 0, "layers.0.experts.2": 0}
    assert [folded.label for folded in fold(kinds)] == [
        "layers.[0–2].w",
        "layers.[3–4].w",
        "layers.0.experts.[0, 2]",
    ]


@pytest.mark.parametrize("ranks", [2, 5])
def test_a_ranks_own_tensors_are_planned_as_a_load_reads_them(run_ranks, tmp_path, ranks):
    def save():
        import torch

        pk.save(tmp_path / "saved", {"w": torch.ones(10), "rng": pk.PerRank(torch.ones(6))})

    run_ranks(3, save)
    checkpoint, mesh = pk.open_checkpoint(tmp_path / "saved"), pk.Mesh(dp=ranks)
    plans = [pk.plan_load(checkpoint, pk.Layout(mesh, "dp"))]
    for subject in (checkpoint, pk.plan_load(checkpoint, pk.Layout(pk.Mesh(dp=3), "dp"))):
        explorer = pk.explore(subject)
        explorer.set_mesh(mesh)
        plans += [explorer.plan, run_code(explorer)["plan"]]
    for plan in plans:
        assert plan.problems == []
        own = [[(r.name, r.sizes) for r in plan.reads(rank) if r.name != "w"] for rank in range(ranks)]
        assert own == [[(f"rng@rank{rank}", (6,))] if rank < 3 else [] for rank in range(ranks)]
    pk.convert(checkpoint, tmp_path / "moved", layout=pk.Layout(mesh, "dp"))
    assert pk.diff(checkpoint, tmp_path / "moved").same
    with pytest.raises(pk.ShardingError, match="stays whole on its own rank"):
        explorer.set_layout("rng@rank0", "dp")
