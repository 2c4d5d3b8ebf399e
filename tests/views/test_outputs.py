"""What a front end other than JupyterLab is sent of an explorer, through a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

pytestmark = pytest.mark.slow


def test_it_is_an_ordinary_widget_whose_picture_follows_later_cells(tmp_path):
    cells = [
        "import parakit as pk\n"
        "explorer = pk.explore({'w': pk.TensorSpec((12,), 'int8', pk.Layout(pk.Mesh(dp=4), 'dp'))})\n"
        "explorer",
        "explorer.set_mesh('dp=3')\nexplorer.model_id",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    config = Config(KernelManager={"transport": "ipc", "ip": str(tmp_path / "k")})
    NotebookClient(notebook, config=config, kernel_name="python3", timeout=120).execute()
    (shown,), (model_id,) = (cell.outputs for cell in notebook.cells)
    assert (
        repr(shown.data["application/vnd.jupyter.widget-view+json"].model_id) == model_id.data["text/plain"]
    )
    assert shown.data["text/plain"].startswith("Load plan, dp=4 → dp=3")
    assert shown.data["image/png"].startswith("iVBOR")
