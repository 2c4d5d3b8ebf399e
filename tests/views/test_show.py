import importlib
import itertools
import subprocess
import sys
import warnings

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

import parakit as pk
from parakit.cluster.protocol.record import CollectiveEvent, CollectiveRecord
from parakit.views.figures.picture import bundle
from parakit.views.palette import INK, RANK_COLOURS, rank_colour
from parakit.views.subjects import HOMES
from tests.views.examples import HOSTILE_NAMES, LLAMA3_8B, misfit, oddities, resharding

SQUARE = pk.Mesh(dp=2, tp=2)


def rows(ranks, length=120):
    return pk.TensorSpec((length,), "float32", pk.Layout(pk.Mesh(dp=ranks), "dp"))


def texts_of(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def colour_at(figure, label):
    """The colour of the pixel just left of a label."""
    bundle(figure)
    (text,) = (text for text in figure.axes[0].texts if text.get_text() == label)
    extent, pixels = text.get_window_extent(), np.asarray(figure.canvas.buffer_rgba())
    return to_hex(pixels[len(pixels) - int(extent.y0 + 5), int(extent.x0) - 4] / 255).upper()


def assert_legible(figure):
    with warnings.catch_warnings(action="error"):
        bundle(figure)
    extents = [(text.get_text(), text.get_window_extent().padded(-0.75)) for text in figure.axes[0].texts]
    assert [
        (a, b) for (a, one), (b, other) in itertools.combinations(extents, 2) if one.overlaps(other)
    ] == []
    assert [text for text, box in extents if not all(figure.bbox.contains(*at) for at in box.corners())] == []


def test_a_layout_is_drawn_in_its_ranks_colours():
    figure = pk.show(pk.Layout(SQUARE, ("tp", "dp")), shape=(10, 6))
    assert isinstance(figure, Figure)
    assert [text for text in texts_of(figure) if text.startswith("rank")] == [
        "rank 0",
        "rank 2",
        "rank 1",
        "rank 3",
    ]
    assert colour_at(figure, "rank 2") == rank_colour(2)


def test_the_figure_promises_nothing_beyond_matplotlibs():
    extra = set(dir(pk.show(SQUARE))) - set(dir(Figure()))
    assert [name for name in extra if not name.startswith("_")] == []


@pytest.mark.parametrize(
    ("saved", "target", "rank"),
    [({"dp": 2, "tp": 2}, {"dp": 3}, 1), ({"dp": 8, "tp": 8}, {"dp": 12, "tp": 4}, 17)],
)
def test_every_read_of_a_lit_rank_is_labelled(saved, target, rank):
    plan = resharding(pk.Mesh(saved), pk.Mesh(target), LLAMA3_8B)
    name = "model.layers.0.mlp.down_proj.weight"
    figure = pk.show(plan, tensor=name, rank=rank)
    assert_legible(figure)
    writers, texts = plan.source.chunks(name).ranks, [text.replace(" → ", "→") for text in texts_of(figure)]
    reads = [read for read in plan.reads(rank) if read.name == name]
    assert len(reads) == 4
    for read in reads:
        assert f"{writers[read.chunk]}→{rank}" in texts


def test_a_chunk_that_is_partly_lit_is_labelled_on_each_side_of_the_edge():
    texts = texts_of(pk.show(pk.plan_load({"w": rows(2)}, {"w": rows(3)}), rank=1))
    first = texts.index("rank 0")
    assert texts[first : first + 8] == ["rank 0", "20", "rank 0", "60", "rank 1", "20", "rank 1", "60"]


def test_the_text_form_of_a_load_holds_its_facts():
    assert str(pk.show(pk.plan_load({"w": rows(4)}, {"w": rows(3)}))).splitlines() == [
        "Load plan, dp=4 → dp=3: 1 tensor, 480 B needed, 720 B read, 240 B on the busiest rank",
        "Bytes needed by rank: 160 B, 160 B, 160 B",
        "Bytes read by rank: 240 B, 240 B, 240 B",
        "w: 120, float32, 480 B",
        "Saved: 4 chunks · dp on dp=4",
        *(f"  rank {rank}: [{30 * rank}:{30 * rank + 30}]" for rank in range(4)),
        "Target: 3 shards · dp on dp=3",
        *(f"  rank {rank}: [{40 * rank}:{40 * rank + 40}]" for rank in range(3)),
        "Overlaps: 6 pieces",
        "  rank 0 → rank 0: [0:30], 120 B",
        "  rank 1 → rank 0: [30:40], 40 B",
        "  rank 1 → rank 1: [40:60], 80 B",
        "  rank 2 → rank 1: [60:80], 80 B",
        "  rank 2 → rank 2: [80:90], 40 B",
        "  rank 3 → rank 2: [90:120], 120 B",
    ]


def test_a_layout_without_a_shape_gets_one_that_fits():
    assert "9 × 8" in str(pk.show(pk.Layout(pk.Mesh(dp=3), "dp")))
    assert "9 × 9" in str(pk.show(oddities()["irregular"].layout))


def test_a_plane_of_an_nd_tensor_can_be_chosen():
    spec = oddities()["experts"]
    figure = pk.show(spec, dims=(0, 3), index={1: 9})
    assert {"showing [:, 9, 0, :]", "rank 2", "rank 3", "rank 6", "rank 7"} <= set(texts_of(figure))
    assert "showing [2, :, 0, :]" in texts_of(pk.show(spec, rank=5))
    assert "showing [2, :, 1, :]" in texts_of(pk.show(spec, rank=5, index={2: 1}))


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        (42, {}, "Cannot draw a value of type int"),
        ({}, {}, "has no tensors"),
        (SQUARE, {"tensor": "w"}, "tensor= does not apply to a Mesh"),
        (pk.Layout(SQUARE), {"plan": (4, 4)}, "its shape as shape="),
        ({"w": rows(2)}, {"plan": pk.Layout(SQUARE)}, "pk.plan_load"),
        ({"weight": rows(2)}, {"tensor": "wieght"}, "Did you mean 'weight'"),
        ({"a.w": rows(2), "b.w": rows(2)}, {"tensor": "w"}, "2 names end in 'w'"),
        (rows(2), {"rank": 2}, "Rank 2 is not in"),
        (rows(2), {"dims": (0, 1)}, "dims= needs 1"),
        (oddities()["experts"], {"index": {0: 4}}, "index= maps"),
    ],
)
def test_mistakes_are_named(subject, options, message):
    with pytest.raises(pk.ShardingError, match=message):
        pk.show(subject, **options)


def test_rank_colours_stay_apart_for_colour_blind_readers():
    # Machado, Oliveira and Fernandes (2009), at full severity: protanopia, deuteranopia, tritanopia.
    visions = [
        np.eye(3),
        [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
        [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
        [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.303900]],
    ]
    to_xyz = np.array([[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0177, 0.1095, 0.8728]])
    linear = np.array([to_rgb(colour) for colour in (INK, *RANK_COLOURS)]) ** 2.2
    for vision in visions:
        x, y, z = np.cbrt(np.clip(linear[1:] @ np.transpose(vision), 0, 1) @ to_xyz.T).T
        lab = np.stack([116 * y, 500 * (x - y), 200 * (y - z)], axis=1)
        assert min(np.linalg.norm(one - other) for one, other in itertools.combinations(lab, 2)) > 12
    ink, *fills = linear @ to_xyz[1] + 0.05
    assert min(fills) / ink > 4.5


@pytest.mark.slow
def test_every_kind_of_figure_is_legible():
    specs = oddities()
    meshes = [pk.Mesh(dp=1), pk.Mesh(pp=3, cp=2, dp=2, tp=2), pk.Mesh(dp=8, tp=8), pk.Mesh(dp=2048, tp=8)]
    for subject in [*meshes, *specs.values(), specs, misfit()]:
        assert_legible(pk.show(subject))
    assert_legible(pk.show(pk.plan_save(specs), tensor="replicated"))
    for problem in misfit().problems:
        assert_legible(pk.show(misfit(), tensor=problem.name))
    for ranks in (8, 128, 2048):
        plan = resharding(pk.Mesh(dp=ranks, tp=8), pk.Mesh(dp=ranks * 3 // 4, tp=8), LLAMA3_8B)
        figure = pk.show(plan, tensor="lm_head.weight", rank=40)
        assert_legible(figure)
        assert any("40" in text for text in texts_of(figure))


@pytest.mark.slow
def test_names_stay_text_whatever_the_style(tmp_path):
    specs = dict.fromkeys([*HOSTILE_NAMES, "long." * 200], rows(2))
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        figures = [pk.show(specs, tensor=name) for name in specs]
    for figure in figures:
        assert_legible(figure)
    assert set(HOSTILE_NAMES[:4]) | {r"line\nbreak\x1b[31m"} <= {
        text for f in figures for text in texts_of(f)
    }
    assert "\x1b" not in str(figures[4])
    figures[1].savefig(tmp_path / "figure.svg")
    assert "<script>" not in (tmp_path / "figure.svg").read_text()


def test_a_timeline_shows_who_waited():
    events = [
        CollectiveEvent(rank, "all_reduce", "dp", 40, rank / 4, (1 - rank) / 4, 0.1, "", True)
        for rank in (0, 1)
    ]
    record = CollectiveRecord(2, 1.0, tuple(events))
    figure = pk.show(record)
    assert_legible(figure)
    assert {"all_reduce on dp", "250 ms"} <= set(texts_of(figure))
    assert str(figure) == repr(record)
    assert "The cell ran no collective." in texts_of(pk.show(CollectiveRecord(2)))


@pytest.mark.slow
def test_a_model_its_plan_its_dry_run_and_its_checkpoint(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 6, bias=False))
    plan = pk.ShardingPlan(pk.Mesh(dp=4), fully_shard="dp")
    assert "Bytes held by rank: 64 B, 64 B, 64 B, 0 B" in str(pk.show(model, plan))
    assert pk.explore(model, plan).plan == plan.specs(model)
    with pytest.raises(pk.ShardingError, match="needs its model"):
        pk.show(plan)
    run = plan.dry_run(model)
    assert_legible(pk.show(run))
    assert run.note in texts_of(pk.show(run))

    pk.save(tmp_path / "saved", {"model": model})
    script = f"""
import sys, parakit as pk
path = {str(tmp_path / "saved")!r}
explorer = pk.explore(path)
explorer.set_mesh("dp=2")
explorer.to_html(path + ".html")
print(pk.show(path), explorer, {{"torch", "matplotlib.pyplot"}} & set(sys.modules), sep="\\n")
"""
    lines = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[0] == "Checkpoint, 1 rank: 1 tensor, 192 B held, 192 B written, 192 B on the busiest rank"
    assert "1 rank → dp=2" in lines[-2]
    assert lines[-1] == "set()"


@pytest.mark.slow
def test_one_rank_alone_shows_a_dtensor_and_the_notebook_explores_the_ranks_model():
    with pk.Cluster(2, device="cpu") as cluster:
        cluster.execute(
            "model = pk.shard(torch.nn.Linear(4, 3), pk.ShardingPlan(pk.Mesh(dp=2), fully_shard='dp'))"
        )
        cluster.execute("texts = [str(pk.show(it, display=False)) for it in (model.weight, model) if rank]")
        assert cluster.collectives().events == ()
        tensor, model = cluster.pull("texts")[1]
        assert "rank 1: [2:3, 0:4]" in tensor
        assert "Bytes held by rank: 40 B, 20 B" in model
        assert pk.explore(cluster.specs("model")).to_frame()["bytes_held"].to_dict() == {
            "weight": 48,
            "bias": 12,
        }


@pytest.mark.parametrize(("name", "module"), HOMES.items())
def test_each_class_that_is_known_by_name_is_where_it_is_looked_for(name, module):
    assert isinstance(getattr(importlib.import_module(module), name), type)
