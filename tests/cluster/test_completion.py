"""Tab, Shift+Tab and `?` in a %%ranks cell, through a real kernel."""

import pytest

from tests.cluster.kernel import plain
from tests.cluster.test_breakpoints import DTENSOR

NAMES = f"""%%ranks
{DTENSOR}
calls = []
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([torch.nn.Linear(2, 2)])
    @property
    def gathered(self):
        "Needs every rank."
        calls.append(1)
        return part.full_tensor()
def train_once(batch, rate=0.5):
    "Takes one step."
    calls.append(1)
network, sample = Net(), {{"tokens": 1}}
globals()[f"only_on_{{rank}}"] = 1
"""


@pytest.fixture(scope="module")
def kernel(shared_kernel):
    shared_kernel.run("if cluster.status().refusal: cluster.restart()\nnetwork_in_notebook = 1; import json")
    shared_kernel.run(NAMES)
    return shared_kernel


@pytest.mark.parametrize(
    ("typed", "added"),
    [
        ("%%ranks\nnetw", ["ork"]),
        ("%%ranks\nx = 1\nprint(network.bl", ["ocks"]),
        ("%%ranks\nnetwork.blocks[0].wei", ["ght"]),
        ("%%ranks\npart.device_mesh.get_coord", ["inate"]),
        ("%%ranks\ndist.all_reduce_co", ["alesced"]),
        ("%%ranks\nsample['tok", ["ens"]),
        ("%%ranks\ntrain_once(1, rat", ["e="]),
        ("%%ranks\nimport torch.distributed.fsd", ["p"]),
        ("%%time\n%%ranks 3\nonly_on", ["_3"]),
        ("%%ranks\nnetwork.gathered.sha", []),
        ("%%ranks\ntrain_once(1).re", []),
        ("%%ranks\npart.T.sha", []),
        ("%%ranks --on nothing\nnetw", []),
        ("netw", ["ork_in_notebook"]),
    ],
)
def test_tab_offers_the_ranks_names_and_runs_nothing(kernel, typed, added):
    assert kernel.complete(typed) == [typed + each for each in added]
    assert kernel.run("cluster.pull('calls')").result == "[[], [], [], []]"


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("train_once(1, ", "train_once(batch, rate=0.5)"),
        ("network.blocks[0]", "Linear(in_features=2"),
        ("network.blocks[0].forward(", "forward(input"),
        ("network.gathered", "Needs every rank."),
        ("part", "local_tensor=tensor([0.5000])"),
    ],
)
def test_shift_tab_explains_the_ranks_objects_and_runs_nothing(kernel, typed, said):
    assert said in kernel.help(f"%%ranks\n{typed}")
    assert kernel.run("cluster.pull('calls')").result == "[[], [], [], []]"


def page_for(kernel, source):
    return plain(kernel.reply_to(kernel.start(source).id)["payload"][0]["data"]["text/plain"])


def test_a_question_mark_shows_help_and_two_the_source(kernel):
    assert "Takes one step." in page_for(kernel, "%%ranks\ntrain_once?")
    assert "calls.append(1)" in page_for(kernel, "%%ranks\ntrain_once??")
    assert "Takes one step." in kernel.run("%%ranks\nx = 1\ntrain_once?").stdout


def test_a_busy_rank_answers(kernel, tmp_path):
    kernel.run(
        f"%%ranks --no-wait\nimport os, time\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.02)"
    )
    try:
        assert kernel.complete("%%ranks\nnetw") == ["%%ranks\nnetwork"]
        assert "Takes one step." in page_for(kernel, "%%ranks\ntrain_once?")
    finally:
        (tmp_path / "go").touch()
        kernel.run("cluster.wait()")


def test_a_rank_that_cannot_answer_is_not_waited_for(kernel):
    kernel.run("pid = cluster.pull('__import__(\"os\").getpid()')[0]; import os, signal")
    kernel.run("import parakit.cluster.controller.session as s; kept = s._BUSY_PROBE_SECONDS")
    kernel.run("s._BUSY_PROBE_SECONDS = 0.1")
    kernel.run("os.kill(pid, signal.SIGSTOP); cluster.execute('pass', ranks=0, wait=False)")
    try:
        assert kernel.complete("%%ranks 0\nnetw") == []
        assert kernel.complete("%%ranks\nonly_on") == ["%%ranks\nonly_on_1"]
    finally:
        kernel.run("os.kill(pid, signal.SIGCONT); s._BUSY_PROBE_SECONDS = kept; cluster.wait()")


def test_a_notebook_variable_on_the_ranks_suggests_push(kernel):
    assert "cluster.push({'network_in_notebook': network_in_notebook})" in kernel.fail(
        "%%ranks\nnetwork_in_notebook"
    )
    assert "Import it in a %%ranks cell" in kernel.fail("%%ranks\njson.dumps(1)")
    assert "push" not in kernel.fail("%%ranks\nnowhere_at_all")
