"""A real Jupyter kernel, as a notebook drives it."""

import os
import re
import sys
import time
from dataclasses import dataclass, field

import psutil

PATIENCE = 120


@dataclass
class Cell:
    """The messages of one execution."""

    id: str
    messages: list = field(default_factory=list)
    prompts: list = field(default_factory=list)

    def of(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    def stream(self, name):
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def result(self):
        return self.of("execute_result")[0]["data"]["text/plain"]

    @property
    def error(self):
        return "".join(f"{content['ename']}: {content['evalue']}" for content in self.of("error"))

    @property
    def displays(self):
        return [content["data"] for content in self.of("display_data") if content["data"]]

    @property
    def live(self):
        """The latest text of the live view."""
        updates = self.of("update_display_data")
        return updates[-1]["data"].get("text/plain", "") if updates else ""


class Kernel:
    def __init__(self, folder):
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        from jupyter_client import KernelManager  # A GPU machine may lack it.

        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=folder, env={**os.environ, "TMPDIR": str(self.temporary)})
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def start(self, source, allow_stdin=False):
        return Cell(self.client.execute(source, stop_on_error=False, allow_stdin=allow_stdin))

    def follow(self, cell, until=None):
        """Reads a cell's messages until the condition holds or, with none, until the cell ends."""
        while not (until and until(cell)):
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            if message["parent_header"].get("msg_id") == cell.id:
                cell.messages.append(message)
                if message["content"].get("execution_state") == "idle":
                    assert until is None, f"the cell ended early: {cell.error}{cell.stdout}{cell.live}"
                    break
        return cell

    def run(self, source):
        cell = self.follow(self.start(source))
        assert not cell.error, cell.error
        return cell

    def converse(self, source, *lines):
        """Runs a cell and types these lines at its prompts. A function among them is called instead."""
        cell = self.start(source, allow_stdin=True)
        for line in lines:
            cell.prompts.append(self.client.get_stdin_msg(timeout=PATIENCE)["content"]["prompt"])
            line() if callable(line) else self.client.input(line)
        return self.follow(cell)

    def reply_to(self, request):
        while (message := self.client.get_shell_msg(timeout=PATIENCE))["parent_header"]["msg_id"] != request:
            pass
        return message["content"]

    def complete(self, code):
        """The texts that Tab would make of this one."""
        reply = self.reply_to(self.client.complete(code))
        return [code[: reply["cursor_start"]] + match for match in reply["matches"]]

    def help(self, code):
        return plain(self.reply_to(self.client.inspect(code))["data"].get("text/plain", ""))

    def fail(self, source):
        """The error of a cell that must fail."""
        error = self.follow(self.start(source)).error
        assert error
        return error

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def plain(text):
    """Without colours."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
