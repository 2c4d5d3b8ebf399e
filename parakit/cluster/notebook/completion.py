"""Tab and Shift+Tab in a `%%ranks` cell, answered by a rank."""

from __future__ import annotations

import re
from typing import Any

from parakit.cluster.cluster import session_of
from parakit.cluster.notebook.options import cluster_for, parse_options
from parakit.cluster.protocol.debugging import Complete, Completions, Explain
from parakit.errors import ParakitError

# The magic's line, and those of magics that only watch it.
_HEAD = re.compile(r"\s*(?:%%(?:time|capture)\b.*\n\s*)*%%ranks\b(.*)\n")


def answer_from_ranks(shell: Any) -> None:
    """Has this shell's kernel pass on the requests about such cells."""
    kernel = shell.kernel
    complete, inspect = kernel.do_complete, kernel.do_inspect

    def do_complete(code: str, cursor_pos: int | None) -> Any:
        cursor, head = len(code) if cursor_pos is None else cursor_pos, _HEAD.match(code)
        if not head or cursor < head.end():
            return complete(code, cursor_pos)
        body = head.end()
        found = _ask(shell, head[1], Complete(code[body:], cursor - body)) or Completions(cursor - body, {})
        start = body + found.start
        kinds = [
            {"start": start, "end": cursor, "text": t, "type": kind} for t, kind in found.matches.items()
        ]
        reply = {"matches": list(found.matches), "cursor_start": start, "cursor_end": cursor}
        return {"status": "ok", "metadata": {"_jupyter_types_experimental": kinds}, **reply}

    def do_inspect(code: str, cursor_pos: int, detail_level: int = 0, *args: Any, **kwargs: Any) -> Any:
        head = _HEAD.match(code)
        if not head or cursor_pos < head.end():
            return inspect(code, cursor_pos, detail_level, *args, **kwargs)
        page = _ask(shell, head[1], Explain(code[head.end() :], cursor_pos - head.end(), detail_level))
        return {"status": "ok", "found": bool(page), "data": page or {}, "metadata": {}}

    kernel.do_complete, kernel.do_inspect = do_complete, do_inspect


def _ask(shell: Any, line: str, question: Complete | Explain) -> Any:
    try:
        options = parse_options(line)
        return session_of(cluster_for(options, shell)).ask_one(options.ranks, question)
    except ParakitError:  # Running the cell will say what is wrong with it.
        return None
