"""Runs the tour without a browser and writes it as one HTML page."""

from nbconvert import HTMLExporter
from record_notebooks import NOTEBOOKS, run

if __name__ == "__main__":
    print(
        "Running the tour. It takes a few minutes, and downloads a 270 MB model the first time.", flush=True
    )
    page = NOTEBOOKS.parent / "build" / "tour.html"
    page.parent.mkdir(exist_ok=True)
    page.write_text(HTMLExporter().from_notebook_node(run(NOTEBOOKS / "00_tour.ipynb"))[0], encoding="utf-8")
    print(page)
