"""Everything that a rank prints or displays, on its way to the notebook."""

from __future__ import annotations

import codecs
import ctypes
import io
import os
import sys
import threading
from collections import deque
from typing import Any, Literal

from parakit.cluster.protocol.messages import Output, Shown
from parakit.cluster.rank.interrupts import atomic
from parakit.cluster.rank.link import Link

Name = Literal["stdout", "stderr"]
_MOST_CHARACTERS = 300_000
_LABEL_CHARACTERS = 10
_MOST_DISPLAYS = 1000
_TAIL_LINES, _LIVE_TAIL_LINES = 10, 2
_LONGEST_HELD = 1 << 17
_MOST_FILE_BYTES = 1 << 24
# These many outputs a tick leave at once, so that a print just before a crash arrives. More are batched.
_PROMPT_OUTPUTS = 10


class Capture:
    """Collects output in order, cuts a flood, and sends the rest while a job runs."""

    def __init__(self, link: Link) -> None:
        self.link, self.lock = link, threading.RLock()
        self.bars: dict[int, str] = {}
        self._outputs: list[Output] = []
        self._tail: deque[Output] = deque(maxlen=_TAIL_LINES)
        self._characters = self._displays = self._cut_lines = self._prompt = 0
        self._last_display: list[Output] = []
        self._active = False
        self._live: list[str] = []
        self._flush_c = ctypes.CDLL(None).fflush
        self._files = [_NativeFile(1, "stdout"), _NativeFile(2, "stderr")]
        self.streams = [Stream(self, 1, "stdout"), Stream(self, 2, "stderr")]
        sys.stdout, sys.stderr = self.streams

    def begin(self) -> None:
        with self.lock:
            self._read_files()
            for file in self._files:
                file.empty()
            self._active, self._prompt = True, _PROMPT_OUTPUTS

    @atomic
    def add(self, output: Output) -> None:
        with self.lock:
            self._read_files()
            self._keep(output)
            if self._prompt:
                self._prompt -= 1
                self._send()

    def tick(self) -> None:
        self._flush_native()
        with self.lock:
            self._read_files()
            self._prompt = _PROMPT_OUTPUTS
            self._send()

    def end(self) -> None:
        self._flush_native()
        with self.lock:
            self._read_files(final=True)
            for stream in self.streams:
                stream.release()
            if cut := self._cut_lines - len(self._tail):
                self._outputs.append(Output("stderr", f"[{cut:,} lines of output were cut here]"))
            self._outputs += self._tail
            if self._displays > _MOST_DISPLAYS:
                self._outputs.append(
                    Output("stderr", f"[after {_MOST_DISPLAYS:,} displays, only the last is shown]")
                )
            self._outputs += self._last_display
            self._last_display = []
            self._tail.clear()
            self.bars.clear()
            self._characters = self._displays = self._cut_lines = 0
            self._send()
            self._active = False

    def _keep(self, output: Output) -> None:
        if output.kind in ("display", "clear"):
            self._displays += 1
            if self._displays <= _MOST_DISPLAYS:
                self._outputs.append(output)
            elif output.kind == "display":
                self._last_display = [output]
            return
        room, text = _MOST_CHARACTERS - self._characters, output.text
        self._characters += len(text) + _LABEL_CHARACTERS
        if len(text) + _LABEL_CHARACTERS <= room:
            self._outputs.append(output)
            return
        if room >= 0:
            shown = text[:room].rpartition("\n")[0]
            text = text.removeprefix(f"{shown}\n")
            notice = f"[a rank may print {_MOST_CHARACTERS:,} characters a cell: only the end follows]"
            self._outputs += [output._replace(text=shown)] * bool(shown) + [Output("stderr", notice)]
        self._cut_lines += text.count("\n") + 1
        last_lines = text.rsplit("\n", _TAIL_LINES)[-_TAIL_LINES:]
        self._tail.extend(Output(output.kind, line[-1000:]) for line in last_lines)

    def _send(self) -> None:
        unfinished = [_overwritten(stream.held)[-1000:] for stream in self.streams if stream.held]
        latest = [each.text for each in self._tail][-_LIVE_TAIL_LINES:]
        live = [*latest, *unfinished, *self.bars.values()]
        if self._active and (self._outputs or live != self._live):
            outputs, self._outputs, self._live = self._outputs, [], live
            self.link.send(Shown(outputs, live))

    def _flush_native(self) -> None:
        self._flush_c(None)
        if sys.__stdout__ and not sys.__stdout__.closed:
            sys.__stdout__.flush()

    def _read_files(self, *, final: bool = False) -> None:
        for file in self._files:
            if (text := file.read_lines(final)) is not None:
                flooding = self._characters > _MOST_CHARACTERS
                for line in [text] if flooding else text.split("\n"):
                    self._keep(Output(file.name, _overwritten(line)))


class Stream(io.TextIOBase):
    """A rank's sys.stdout or sys.stderr. It passes text on once a line is whole."""

    encoding, errors = "utf-8", "replace"

    def __init__(self, capture: Capture, descriptor: int, name: Name) -> None:
        self._capture, self._descriptor, self._kind = capture, descriptor, name
        self.name, self.held = f"<{name}>", ""
        self.buffer = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115

    @atomic
    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if self._capture.link.is_forked:
            self.buffer.write(text.encode(errors="replace"))
            return len(text)
        with self._capture.lock:
            self.held += text
            if len(self.held) > _LONGEST_HELD:
                self.held = _overwritten(self.held)
            if text.endswith("\n") or len(self.held) > _LONGEST_HELD:
                self.release()
        return len(text)

    def release(self) -> None:
        text, self.held = self.held, ""
        if text:
            self._capture.add(Output(self._kind, _overwritten(text.removesuffix("\n"))))

    def fileno(self) -> int:
        return self._descriptor

    def writable(self) -> bool:
        return True

    def reconfigure(self, **options: Any) -> None:
        """Scripts call this for line buffering, which they already have."""

    def close(self) -> None:
        """It stays open for the next cell."""


class _NativeFile:
    """The file behind a descriptor, where C code and child processes write."""

    def __init__(self, descriptor: int, name: Name) -> None:
        self.name = name
        self._descriptor, self._offset, self._held = os.dup(descriptor), 0, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read_lines(self, final: bool) -> str | None:
        """The new whole lines, without the last one's end."""
        size = os.fstat(self._descriptor).st_size
        if size <= self._offset and not (final and self._held):
            self._offset = size
            return None
        while self._offset < size:
            data = os.pread(self._descriptor, size - self._offset, self._offset)
            self._offset += len(data) or size
            self._held += self._decoder.decode(data)
        if self._offset > _MOST_FILE_BYTES:
            self.empty()
        if final or len(self._held) - self._held.rfind("\n") > _LONGEST_HELD:
            lines, self._held = self._held.removesuffix("\n"), ""
            return lines
        lines, newline, self._held = self._held.rpartition("\n")
        return lines if newline else None

    def empty(self) -> None:
        if self._offset:
            os.ftruncate(self._descriptor, 0)
            self._offset = 0


def _overwritten(text: str) -> str:
    """What a terminal would leave of lines with carriage returns."""
    if "\r" not in text:
        return text
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
