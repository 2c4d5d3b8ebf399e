"""Runs a command, and turns whatever goes wrong into one line and an exit code."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Sequence

import typer

from parakit.cli.commands import app
from parakit.cli.output import in_options, print_json, printable
from parakit.errors import ParakitError

FAILED, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            code = typer.main.get_command(app).main(arguments, "parakit", standalone_mode=False)
            sys.stdout.flush()
            return code or 0
        except (KeyboardInterrupt, typer.Abort):
            return INTERRUPTED
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return PIPE_CLOSED
        except Exception as error:
            if os.environ.get("PARAKIT_TRACEBACK"):
                raise
            message = _say("error", _explain(error))
            if "--json" in arguments:
                print_json({"error": message})
            return FAILED


def _explain(error: Exception) -> str:
    if hasattr(error, "format_message"):  # a usage error; its class differs between versions of typer
        return f"{error.format_message()} See parakit --help."
    if isinstance(error, ParakitError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}. Set PARAKIT_TRACEBACK=1 to see where."


def _show_warning(message: Warning | str, *place: object, **more: object) -> None:
    _say("warning", str(message))


def _say(kind: str, message: str) -> str:
    line = printable(re.sub(r"\s*\n\s*", " ", in_options(message)))
    print(f"parakit: {kind}: {line}", file=sys.stderr)
    return line
