"""What a notebook stores of an explorer: a picture, which follows its edits.

JupyterLab draws a stored widget output as an error once the kernel has gone, whatever else the output holds.
So there the output is the picture alone, and `widgets/stills.js` lays the live explorer over it.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from IPython import get_ipython
from IPython.display import publish_display_data

Bundle = tuple[dict[str, Any], dict[str, Any]]

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class Captions(NamedTuple):
    in_a_notebook: str
    on_a_rank: str


class Stills:
    """The outputs of one widget. `draw(caption)` makes the picture, anew whenever `state()` has changed."""

    def __init__(
        self, model_id: str, state: Callable[[], Hashable], draw: Callable[[str], Bundle], captions: Captions
    ) -> None:
        self._captions = captions
        self._model_id, self._state, self._draw = model_id, state, draw
        self._drawn: tuple[Hashable, Bundle] | None = None
        self._published: dict[bool, Hashable] = {}  # by whether the outputs name the widget

    def picture(self) -> Bundle:
        """The picture alone. Its base64 ends in the widget's id, after the end of the PNG."""
        if self._drawn is None or self._drawn[0] != self._state():
            state, (data, metadata) = self._state(), self._draw(self._captions.in_a_notebook)
            png = base64.b64decode(data["image/png"])
            marked = base64.b64encode(png + bytes(-len(png) % 3)).decode() + self._model_id
            self._drawn = state, ({**data, "image/png": marked}, metadata)
        return self._drawn[1]

    def bundle(self) -> Bundle:
        """An ordinary widget output, with the picture for whatever cannot run a widget."""
        if not _in_kernel():
            return self._draw(self._captions.on_a_rank)
        data, metadata = self.picture()
        view = {"version_major": 2, "version_minor": 1, "model_id": self._model_id}
        return {**data, _WIDGET_VIEW: view}, metadata

    def display(self) -> None:
        if _in_kernel():
            self.refresh()
            self._publish(as_widget=not _is_run_from_jupyterlab(), update=False)
        else:
            publish_display_data(*self.bundle())

    def refresh(self) -> None:
        """Brings the outputs up to date. An explorer that was never displayed draws nothing."""
        for as_widget, state in list(self._published.items()):
            if state != self._state():
                self._publish(as_widget=as_widget, update=True)

    def _publish(self, *, as_widget: bool, update: bool) -> None:
        self._published[as_widget] = self._state()
        transient = {"display_id": f"{self._model_id}-{'widget' if as_widget else 'picture'}"}
        data, metadata = self.bundle() if as_widget else self.picture()
        publish_display_data(data, metadata, transient=transient, update=update)


def _in_kernel() -> bool:
    return hasattr(get_ipython(), "kernel")


def _is_run_from_jupyterlab() -> bool:
    """Its notebooks, like those of Notebook 7, send this key with each cell."""
    shell: Any = get_ipython()
    return "deletedCells" in (shell.parent_header.get("metadata") or {})
