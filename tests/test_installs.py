"""Each way to install parakit, in a new environment and used from another folder."""

import shutil
import subprocess
import sys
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


@pytest.mark.parametrize("route", ["wheel", "sdist", "git", "editable"])
def test_a_new_install_works(routes, route, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    run(
        programs / "pip",
        "install",
        "-c",
        ROOT / "constraints.txt",
        *routes[route],
        cwd=tmp_path,
    )
    (tmp_path / "first_use.py").write_text(FIRST_USE)
    run(programs / "python", "first_use.py", cwd=tmp_path)
    assert (tmp_path / "page.html").stat().st_size > sum(
        path.stat().st_size for path in ROOT.glob("widgets/*.js")
    ) / 2
    assert "float32" in run(programs / "parakit", "inspect", "ckpt", cwd=tmp_path)
    shutil.rmtree(tmp_path / "env")
