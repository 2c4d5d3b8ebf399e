"""Each way to install parakit, in a new environment and used from another folder."""

import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

FIRST_USE = """
import parakit as pk

with pk.Cluster(2) as cluster:
    cluster.execute('''
mesh, whole = pk.Mesh(dp=2), torch.arange(35.0).view(7, 5)
pk.save("ckpt", {"w": pk.distribute(whole, pk.Layout(mesh, "dp"))})
columns = pk.load("ckpt", {"w": pk.distribute(torch.zeros(7, 5), pk.Layout(mesh, None, "dp"))})["w"]
same = torch.equal(columns.to_local().cpu(), whole.chunk(2, dim=1)[rank])
''')
    assert cluster.pull("same") == [True, True]
pk.explore("ckpt").to_html("page.html")
"""

# What the first use leaves out of each dependency: stores, CRCs, bars, tables, figures, widgets and magics.
FURTHER_USE = """
import torch
from IPython.core.interactiveshell import InteractiveShell

import parakit as pk

pk.save("memory://ckpt", {"w": torch.eye(3), "step": 7}, progress=True)
assert pk.diff("memory://ckpt", pk.convert("memory://ckpt", "state.pt")).same
assert pk.open_checkpoint("state.pt").verify().checksummed
plan = pk.plan_load(pk.open_checkpoint("ckpt"), pk.Layout(pk.Mesh(tp=3), None, "tp"))
assert len(plan.to_frame()) == 6
pk.show(plan, display=False).savefig("plan.png")
assert pk.explore(plan).get_state()
shell = InteractiveShell.instance()
shell.run_line_magic("load_ext", "parakit")
with pk.Cluster(1) as cluster:
    shell.run_cell("%%ranks\\nanswer = rank + 42").raise_error()
    assert cluster.pull("answer") == [42]
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1500)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    """What pip is given for each route, all made from the last commit."""
    folder = tmp_path_factory.mktemp("sources")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "hatchling", "build", "-d", folder, cwd=folder / "clone")
    return {
        "wheel": list(folder.glob("*.whl")),
        "sdist": list(folder.glob("*.tar.gz")),
        "git": [f"git+{(folder / 'clone').as_uri()}"],
        "editable": ["-e", folder / "clone"],
    }


def test_the_wheel_holds_one_typed_package(routes):
    names = zipfile.ZipFile(*routes["wheel"]).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"parakit"}
    assert {"parakit/py.typed", "parakit/__init__.pyi", "parakit/widgets/app.js"} <= set(names)


def install_and_use(arguments, folder):
    """Returns the folder of the new environment's programs."""
    venv.create(folder / "env", with_pip=True)
    programs = folder / "env" / "bin"
    run(programs / "pip", "install", "-c", ROOT / "constraints.txt", *arguments, cwd=folder)
    (folder / "first_use.py").write_text(FIRST_USE)
    run(programs / "python", "first_use.py", cwd=folder)
    scripts = sum(path.stat().st_size for path in ROOT.glob("widgets/*.js"))
    assert (folder / "page.html").stat().st_size > scripts / 2
    assert "float32" in run(programs / "parakit", "inspect", "ckpt", cwd=folder)
    return programs


@pytest.mark.parametrize("route", ["wheel", "sdist", "git", "editable"])
def test_a_new_install_works(routes, route, tmp_path):
    install_and_use(routes[route], tmp_path)
    shutil.rmtree(tmp_path / "env")


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the oldest releases have no wheels for this Python"
)
def test_the_declared_minimum_versions_work(routes, tmp_path):
    """All but torch, whose oldest release `make test-versions` covers."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(requirement.split(">=") for requirement in declared)
    pins = [f"{name}=={floor}" for name, floor in floors.items() if name != "torch"]
    programs = install_and_use([*routes["wheel"], *pins], tmp_path)
    (tmp_path / "further_use.py").write_text(FURTHER_USE)
    run(programs / "python", "further_use.py", cwd=tmp_path)
    assert "--mesh" in run(programs / "parakit", "convert", "--help", cwd=tmp_path)
    run(programs / "parakit", "convert", "ckpt", "thirds", "--mesh", "dp=3", "--no-fsync", cwd=tmp_path)
    run(programs / "parakit", "diff", "ckpt", "thirds", cwd=tmp_path)
    shutil.rmtree(tmp_path / "env")
