"""What every explorer does: it answers the page's questions, keeps a still, and writes an offline page."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import traitlets

from parakit.errors import ParakitError, ShardingError
from parakit.views import text
from parakit.views.widget import front_end
from parakit.views.widget.answers import pack
from parakit.views.widget.stills import Bundle, Captions, Stills

Handlers = Mapping[str, Callable[..., Any]]

_PART = 900_000  # characters of one message, which must stay under 2 MB


class LiveView(anywidget.AnyWidget):
    """A subclass has the traits `selection` and `_app`, which is its name in `widgets/apps.js`."""

    _esm = front_end.module("notebook.js")
    _css = front_end.style()
    _id = traitlets.Unicode().tag(sync=True)
    _opening = traitlets.Dict().tag(sync=True)
    _captions: ClassVar[Captions]
    _revision = 0

    def __init__(self, opening: dict[str, Any], **traits: Any) -> None:
        own_id = secrets.token_hex(16)
        super().__init__(model_id=own_id, _id=own_id, _opening=opening, **traits)
        self._stills = Stills(own_id, self._state, self._draw_still, self._captions)
        self.observe(self._follow_selection, "selection")
        self.on_msg(self._reply)

    def _questions(self) -> Handlers:
        """What the page may ask about the current revision."""
        raise NotImplementedError

    def _actions(self) -> Handlers:
        return {}

    def _draw_still(self, caption: str) -> Bundle:
        raise NotImplementedError

    def _state(self) -> tuple[int, str]:
        return self._revision, repr(self.selection)

    def _opening_of(self, answers: Mapping[str, Any], *, edited: bool = False) -> dict[str, Any]:
        """Starts a revision, which brings along those of the answers that fit in one message."""
        self._revision += 1
        small, room = {}, _PART
        for question, answer in answers.items():
            if len(packed := pack(answer)) <= room:
                small[question], room = packed, room - len(packed)
        return {"revision": self._revision, "edited": edited, "answers": small}

    def _write_page(
        self, path: str | os.PathLike[str], title: str, packed: Mapping[str, str], lacking: str
    ) -> Path:
        content = {"app": self._app, "answers": packed, "selection": self.selection, "lacking": lacking}
        file = Path(path).expanduser()
        file.write_text(front_end.page(text.printable(title), content), encoding="utf-8", newline="\n")
        return file

    def _follow_selection(self, _change: Any) -> None:
        # A locked property was set by the page, which asks for a picture once its clicks pause.
        if "selection" not in self._property_lock:
            self._stills.refresh()

    def _still(self) -> Bundle:
        self._stills.refresh()
        return self._stills.picture()

    def _reply(self, _widget: Any, request: Any, _buffers: Any) -> None:
        question, *arguments = request["question"]
        questions = self._questions()
        try:
            if question in questions and request["revision"] != self._revision:
                raise ShardingError("The plan has changed meanwhile.")
            packed = pack({**questions, **self._actions(), "still": self._still}[question](*arguments))
        except Exception as error:
            self.send({"id": request["id"], "error": str(error)[:2000]})
            if not isinstance(error, ParakitError):
                raise
        else:
            for start in range(0, len(packed), _PART):
                last = start + _PART >= len(packed)
                self.send({"id": request["id"], "part": packed[start : start + _PART], "last": last})

    def _ipython_display_(self) -> None:
        self._stills.display()

    def _repr_mimebundle_(self, **_options: Any) -> Bundle:
        return self._stills.bundle()
