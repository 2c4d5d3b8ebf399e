"""Runs notebooks (all, by default) and stores their outputs, for GitHub to show and nbval to compare."""

import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def run(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as sockets:
        # GitHub refuses some notebooks with stored widget state.
        NotebookClient(
            notebook,
            config=Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"}),
            kernel_name="python3",
            timeout=1200,
            record_timing=False,
            store_widget_state=False,
            coalesce_streams=True,
            resources={"metadata": {"path": str(path.parent)}},
        ).execute()
    notebook.metadata = nbformat.from_dict(METADATA)
    # Without that state JupyterLab would show an error in place of the picture that each widget leaves.
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    # Temporary folders belong to this machine. sanitize.cfg takes the stand-in for one of them.
    temporary_folder = re.escape(tempfile.gettempdir()) + r"/tmp\w+"
    return nbformat.reads(re.sub(temporary_folder, "$TMPDIR", nbformat.writes(notebook)), as_version=4)


if __name__ == "__main__":
    for path in [Path(argument) for argument in sys.argv[1:]] or sorted(NOTEBOOKS.glob("*.ipynb")):
        print(f"recording {path.name}", flush=True)
        nbformat.write(run(path), path)
