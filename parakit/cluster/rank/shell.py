"""IPython on a rank: its syntax, its magics and its rich displays."""

from __future__ import annotations

import ast
import atexit
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from parakit.cluster.protocol.messages import Output
from parakit.cluster.protocol.shipping import Source, remember_source
from parakit.errors import ParakitError
from parakit.tensors.describe import spec_of

_WIDGET = "application/vnd.jupyter.widget-view+json"
_ONLY_DISPLAYING = ("IPython.core.formatters", "IPython.core.events")
_RESULT = "<result>"
_pager: ContextVar[Callable[[Any], None] | None] = ContextVar("pager", default=None)
_TIMED_HEAD = re.compile(r"\s*%%time\b.*\n(?:[ \t]*\n)*")


class _Publisher(DisplayPublisher):
    emit: Callable[[Output], None]

    def publish(self, data: Any, metadata: Any = None, *_: Any, transient: Any = None, **__: Any) -> None:
        # A widget needs a kernel to talk to, so only its picture or text goes.
        data = {kind: value for kind, value in data.items() if kind != _WIDGET}
        text, display_id = data.get("text/plain", ""), (transient or {}).get("display_id")
        if set(data) == {"text/plain"}:
            self.emit(Output("stdout", text, display_id=display_id))
        elif data:
            self.emit(Output("display", text, data, metadata or {}, display_id))

    def clear_output(self, wait: bool = False) -> None:
        self.emit(Output("clear"))


class _Compiler(CachingCompiler):
    """Gives the body of a `%%time` cell the name and the line numbers of that cell."""

    timed: tuple[str, int] | None = None

    def __call__(self, source: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        if self.timed and filename.startswith("<timed "):
            filename, source = self.timed[0], ast.increment_lineno(source, self.timed[1])
        return super().__call__(source, filename, *args, **kwargs)


class RankShell(InteractiveShell):
    """Runs cells, but leaves their errors to the caller."""

    open_post_mortem: Callable[[], None]

    @classmethod
    def create(cls) -> RankShell:
        config = Config({"HistoryManager": {"enabled": False}, "IPCompleter": {"use_jedi": False}})
        shell = cls.instance(config=config, display_pub_class=_Publisher, compiler_class=_Compiler)
        atexit.unregister(shell.atexit_operations)  # It only tidies a history, slowly.
        plain = shell.display_formatter.formatters["text/plain"]  # type: ignore[union-attr]
        plain.for_type_by_name("torch.distributed.tensor", "DTensor", _show_layout)
        shell.set_hook("show_in_pager", RankShell._page)
        return shell

    def send_displays_to(self, emit: Callable[[Output], None]) -> None:
        self.display_pub.emit = emit  # type: ignore[attr-defined]

    @contextmanager
    def paging_to(self, take: Callable[[Any], None]) -> Iterator[None]:
        """Hands over the pages of help that this thread would show."""
        token = _pager.set(take)
        try:
            yield
        finally:
            _pager.reset(token)

    def debugger(self, force: bool = False) -> None:
        """What `%debug` calls."""
        if force:
            self.open_post_mortem()

    def init_prompts(self) -> None:
        """Sets no sys.ps1, by which Lightning would take a rank for a notebook and refuse strategy="ddp"."""

    def enable_gui(self, gui: Any = None) -> None:
        """Inline figures ask for an event loop, and need none."""

    def ask_exit(self) -> None:
        """`exit()` ends the cell as `sys.exit()` does. The rank lives on."""
        raise SystemExit

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """`%run` would show an error and go on. Unless the cell fails, nothing is repaired."""
        caller = sys._getframe(1).f_globals["__name__"]
        if caller not in _ONLY_DISPLAYING and (error := sys.exception()):
            raise error
        super().showtraceback(*args, **kwargs)

    def run_cell(self, *args: Any, **kwargs: Any) -> Any:
        """So would `%%capture`."""
        result = super().run_cell(*args, **kwargs)
        if error := result.error_in_exec or result.error_before_exec:
            raise error
        return result

    def run_source(self, source: str, name: str) -> None:
        """Runs a cell and displays its last expression."""
        blank_lines = "\n" * (len(source) - len(source.lstrip("\n")))
        remember_source(name, Source(name, source))
        head = _TIMED_HEAD.match(source)
        _Compiler.timed = (name, head[0].count("\n")) if head else None
        tree = ast.parse(blank_lines + self.transform_cell(source.lstrip("\n")), name)
        if tree.body and isinstance(last := tree.body[-1], ast.Expr):
            # As one piece of code, the cell is one frame to the debugger.
            keep = ast.Assign([ast.Name(_RESULT, ast.Store())], last.value)
            tree.body[-1] = ast.fix_missing_locations(ast.copy_location(keep, last))
        self.events.trigger("pre_execute")
        try:
            exec(compile(tree, name, "exec", dont_inherit=True), self.user_ns)
            value = self.user_ns.pop(_RESULT, None)
            if value is not None and not self.displayhook.semicolon_at_end_of_expression(source):
                self._show(value)
        finally:
            self.events.trigger("post_execute")

    def _page(self, data: Any, *_: Any, **__: Any) -> None:
        page = data if isinstance(data, dict) else {"text/plain": data}
        if take := _pager.get():
            take(page)
        else:
            print(page["text/plain"].rstrip("\n"))

    def _show(self, value: Any) -> None:
        data, metadata = self.display_formatter.format(value)  # type: ignore[union-attr]
        for stream in (sys.stdout, sys.stderr):
            getattr(stream, "release", stream.flush)()
        self.display_pub.publish(data, metadata)


def _show_layout(tensor: Any, printer: Any, _: bool) -> None:
    """A DTensor's values lie on other ranks, and fetching them would be a collective."""
    try:
        printer.text(repr(spec_of(tensor)).replace("TensorSpec", "DTensor", 1))
    except ParakitError:
        printer.text(f"DTensor({tuple(tensor.shape)}, {tensor.dtype}, {tensor.placements})")
