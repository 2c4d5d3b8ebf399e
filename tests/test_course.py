"""Guards the notebooks' own test: nbval passes whatever it is told to skip, or has nothing to compare."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def test_the_course_is_numbered_and_each_notebook_leads_to_the_next():
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(len(NOTEBOOKS)))
    for number, path in enumerate(NOTEBOOKS):
        cells = nbformat.read(path, as_version=4).cells
        assert cells[0].source.startswith(f"# {number}. ")
        assert "\n**Goal.** " in cells[0].source
        assert "**Next:** " in cells[-1].source
        assert all(later.name in cells[-1].source for later in NOTEBOOKS[number + 1 :][:1]), path.name


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_every_cell_has_run_and_is_compared(path):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for cell in cells:
        assert not re.search("NBVAL_|PYTEST_VALIDATE_", cell.source)
        assert set(cell.metadata.get("tags", [])) <= {"raises-exception"}
    assert any("assert " in cell.source for cell in cells)
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)
    assert "widgets" not in notebook.metadata


@pytest.mark.slow
def test_a_corrupted_output_fails(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/01_meshes_and_layouts.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if cell.cell_type == "code"][:2]
    picture = notebook.cells[1].outputs[0].data
    assert "[4:8, 4:8]" in picture["text/plain"]
    picture["text/plain"] = picture["text/plain"].replace("[4:8, 4:8]", "[4:8, 4:9]")
    nbformat.write(notebook, tmp_path / "corrupted.ipynb")

    flags = re.search(r"^NBVAL := (.*)$", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    command = [sys.executable, "-m", "pytest", *flags, tmp_path / "corrupted.ipynb"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert "1 failed, 1 passed" in result.stdout
    assert "[4:8, 4:9]" in result.stdout
