"""Finds the front end's files, and joins them into one module or one offline page."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export (?!default)", re.MULTILINE)


def folder() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "widgets" if (package / "widgets").is_dir() else package.parent / "widgets"


def _read(name: str) -> str:
    return (folder() / name).read_text(encoding="utf-8")


@cache
def module(entry: str) -> str:
    """`entry` after all that it imports. anywidget loads a Blob, from which no import can resolve."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        source = _read(name)
        for imported in _IMPORT.findall(source):
            if imported not in sources:
                add(imported)
        sources[name] = _EXPORT.sub("", _IMPORT.sub("", source))

    add(entry)
    return "\n".join(sources.values())


@cache
def style() -> str:
    return _read("frame.css") + _read("drawing.css") + _read("search.css")


def page(title: str, content: dict[str, Any]) -> str:
    """A page that holds everything. Its policy lets it run its own script and reach nothing else."""
    script = module("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    fields = {
        "digest": digest,
        "title": html.escape(title),
        "style": style(),
        "content": json.dumps(content).replace("<", "\\u003c"),
        "script": script,
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda field: fields[field[1]], _read("page.html"))
