"""Runs the tour without a browser and writes it as one HTML page."""

from nbconvert import HTMLExporter
from record_notebooks import NOTEBOOKS, run

if __name__ == "__main__":
    print(
        "Running the tour. It takes a few minutes, and downloads a 270 MB model the first time.", flush=True
    )
    page = NOTEBOOKS.parent / "build" / "tour.html"
    page.parent.mkdir(exist_ok=True)
    tour = run(NOTEBOOKS / "00_tour.ipynb")
    for cell in tour.cells:
        if "outputs" in cell:  # A cell's live view leaves an empty display, which nbconvert warns of.
            cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
    page.write_text(HTMLExporter().from_notebook_node(tour)[0], encoding="utf-8")
    print(page)
