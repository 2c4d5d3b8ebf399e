"""`pk.log`, its table and its chart."""

import math
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import parakit as pk
from parakit.cluster.display.chart import chart, curve_of
from parakit.cluster.display.metrics import Metrics
from parakit.cluster.protocol.debugging import LogRow
from tests.cluster.kernel import wait_until
from tests.cluster.test_breakpoints import DTENSOR


def logged(*runs):
    """Each run is a dict of rank to a list of (step, values)."""
    metrics = Metrics()
    for run in runs:
        metrics.begin_cell()
        for rank, rows in run.items():
            metrics.add(rank, [LogRow(step, 0.0, values) for step, values in rows])
    return metrics


def texts_of(data):
    return [each.text for each in ElementTree.fromstring(data["image/svg+xml"]).findall(".//{*}text")]


def test_outside_a_cluster_it_prints(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    pk.log(step=np.int64(7), loss=torch.tensor([0.5], requires_grad=True), tokens=np.int32(12), lr=1e-4)
    pk.log(done=True)
    assert (
        capsys.readouterr().out == "[rank 3] step=7 loss=0.5 tokens=12 lr=0.0001\n[rank 3] step=8 done=True\n"
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_function_logs_each_call(capsys):
    compiled = torch.compile(lambda x: pk.log(step=0, y=x * 2), backend="eager")
    for value in (1.0, 2.0):
        compiled(torch.tensor(value))
    assert capsys.readouterr() == ("step=0 y=2\nstep=0 y=4\n", "")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"loss": torch.ones(2)}, r"shape \(2,\).*loss.mean\(\)"),
        ({"loss": [1]}, "it is a list"),
        ({"step": 0.5}, "a step is a whole number"),
        ({"rank": 1}, "a column of its own"),
    ],
)
def test_what_is_not_one_value_is_refused(values, message):
    with pytest.raises(pk.ParakitError, match=message):
        pk.log(**values)


def test_the_table_has_each_call_as_it_was(cluster):
    cluster.metrics(clear=True)
    cluster.execute("x = torch.zeros(())\nfor i in range(3): x += rank; pk.log(step=i, loss=x)")
    cluster.execute("pk.log(step=2, accuracy=0.5, split='test')", ranks=1)
    frame = cluster.metrics(clear=True)
    first = frame[frame["run"] == frame["run"].min()]
    expected = [[step, rank, rank * (step + 1)] for step in range(3) for rank in range(4)]
    assert first[["step", "rank", "loss"]].to_numpy().tolist() == expected
    assert frame.iloc[12:][["rank", "accuracy", "split"]].to_numpy().tolist() == [[1, 0.5, "test"]]
    assert (len(cluster.metrics()), cluster.collectives().events) == (0, ())


def test_a_failed_cell_keeps_its_rows(cluster):
    cluster.metrics(clear=True)
    with pytest.raises(pk.RankError):
        cluster.execute("pk.log(step=5, loss=2.0); 1 / 0", ranks=0)
    assert cluster.metrics()["loss"].tolist() == [2]


def test_a_partial_dtensor_is_refused_and_a_whole_one_logged(cluster):
    cluster.execute(DTENSOR)
    with pytest.raises(pk.RankError, match="holds only a part"):
        cluster.execute("pk.log(loss=part)")
    cluster.metrics(clear=True)
    cluster.execute("pk.log(loss=part.redistribute(placements=[torch.distributed.tensor.Replicate()]))")
    assert cluster.metrics()["loss"].tolist() == [8] * 4


def test_a_background_cells_chart_and_table_are_live(kernel, tmp_path):
    kernel.run("cluster.metrics(clear=True);")
    wait = f"while not os.path.exists('{tmp_path}/go'): time.sleep(0.02)"
    cell = kernel.run(f"%%ranks --no-wait\nimport os, time\npk.log(step=0, loss=1.0 * rank)\n{wait}")
    place = cell.of("display_data")[0]["transient"]
    try:
        while True:
            content = kernel.client.get_iopub_msg(timeout=60)["content"]
            if content.get("transient") == place and content["data"]["text/plain"] == "step 0: loss 1.5":
                break
        wait_until(lambda: kernel.run("len(cluster.metrics())").result == "4")
    finally:
        (tmp_path / "go").touch()
        ended = kernel.run("cluster.wait()")
    assert "loss" in texts_of(ended.displays[0])


def test_a_curve_is_the_mean_and_the_range_of_the_ranks():
    rows = {rank: [(step, {"loss": float(step * rank)}) for step in range(3)] for rank in (1, 3)}
    curve = curve_of(logged(rows).series(0)["loss"])
    assert [each.tolist() for each in curve[:4]] == [[0, 1, 2], [0, 2, 4], [0, 1, 2], [0, 3, 6]]


def test_a_long_run_keeps_its_spike_in_a_small_chart():
    metrics = logged({0: [(step, {"loss": 900.0 if step == 31_337 else 1.0}) for step in range(50_000)]})
    assert curve_of(metrics.series(0)["loss"]).high.max() == 900
    assert len(chart(metrics, 0)["image/svg+xml"]) < 15_000


def test_a_run_is_drawn_with_those_that_it_continues_and_no_others():
    runs = [{0: [(step, {"loss": 1.0}) for step in steps]} for steps in (range(9), range(5), range(5, 9))]
    lines = [ElementTree.fromstring(chart(logged(*runs), run)["image/svg+xml"]) for run in range(3)]
    assert [len(each.find(".//{*}polyline").get("points").split()) for each in lines] == [9, 5, 9]


@pytest.mark.parametrize("values", [[0.0], [1e308, -1e308], [1e-320, 0.0], [True, False], [3, 10**30]])
def test_extreme_values_and_names_stay_drawable(values):
    data = chart(logged({0: [(step, {"<b>&\x00": value}) for step, value in enumerate(values)]}), 0)
    assert texts_of(data)[0] == "<b>&"
    assert "nan" not in data["image/svg+xml"]


@pytest.mark.parametrize("before", [[], [1.0]])
def test_the_first_nan_is_pointed_out(before):
    rows = [(step, {"loss": value}) for step, value in enumerate([*before, math.nan, math.inf])]
    assert f"NaN or inf, first at step {len(before)}" in texts_of(chart(logged({0: rows}), 0))
