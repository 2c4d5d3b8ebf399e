import inspect
import re
from pathlib import Path

import nbformat
import pytest

import parakit as pk
from scripts import record_notebooks, write_api

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", pk.__all__)
def test_a_public_name_has_an_example_and_its_members_have_docstrings(name):
    value = getattr(pk, name)
    assert ">>> " in (value.__doc__ or "")
    if inspect.isclass(value):
        assert [name for name, member in write_api.members(value) if not inspect.getdoc(member)] == []


def test_the_reference_matches_the_docstrings():
    assert write_api.PAGE.read_text(encoding="utf-8") == write_api.page(), "run scripts/write_api.py"


def test_links_lead_to_files():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    ]
    assert len(links) > 20
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_cells_of_the_readme_run(tmp_path):
    sources = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbformat.write(notebook, tmp_path / "readme.ipynb")
    (output,) = record_notebooks.run(tmp_path / "readme.ipynb").cells[-1].outputs
    assert re.fullmatch(r"\[ranks 0–2\]\s+7\s*", output.get("text") or output.data["text/plain"])
