"""The Figure that `show` returns, and how it reaches a notebook. It adds no public member to Figure."""

from __future__ import annotations

import base64
import io
import sys
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

_SCREEN_DPI = 96


class Picture(Figure):
    """A Figure that pyplot does not know of. Its `str` holds its facts as text."""

    _facts = ""
    _just_shown = False

    def _ipython_display_(self) -> None:
        from IPython.display import publish_display_data

        if not self._just_shown:
            publish_display_data(*bundle(self))

    def __repr__(self) -> str:
        return self._facts

    __str__ = __repr__


def bundle(picture: Picture) -> tuple[dict[str, Any], dict[str, Any]]:
    """The data and the metadata of a notebook's output."""
    canvas, png = FigureCanvasAgg(picture), io.BytesIO()
    canvas.draw()
    # Flat colours suit a palette, which makes a stored picture about a third of the size.
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image.quantize(method=Image.Quantize.FASTOCTREE).save(png, "png")
    size = {"width": round(picture.get_figwidth() * _SCREEN_DPI)}
    data = {"image/png": base64.b64encode(png.getvalue()).decode(), "text/plain": str(picture)}
    return data, {"image/png": size}


def show_once(picture: Picture) -> None:
    """Displays it now, and not again when it turns out to be the value of this cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return

    def forget() -> None:
        picture._just_shown = False
        shell.events.unregister("post_execute", forget)

    picture._ipython_display_()
    picture._just_shown = True
    shell.events.register("post_execute", forget)
