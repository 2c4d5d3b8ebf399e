"""A real Chromium and a real JupyterLab on loopback, for the tests, the benchmark and the screenshot."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

REPOSITORY = Path(__file__).resolve().parents[2]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PATIENCE = 90


def find_browser():
    """The browser in PARAKIT_BROWSER, or one on PATH. None stands for the one that Playwright fetched."""
    names = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
    return os.environ.get("PARAKIT_BROWSER") or next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_browser(), args=[*QUIET, "--disable-gpu"])
        try:
            yield browser
        finally:
            browser.close()


class WatchedPage:
    """A page that notes its errors and messages, and refuses and notes every request that leaves `home`."""

    def __init__(self, browser, home, **options):
        self.page = browser.new_page(**{"viewport": {"width": 1240, "height": 1000}, **options})
        self.page.set_default_timeout(PATIENCE * 1000)
        self.errors, self.strays, self.message_sizes = [], [], []
        self.page.on("websocket", lambda socket: socket.on("framereceived", self._note_size))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        self.page.route(lambda url: not url.startswith((home, f"blob:{home}")), self._refuse)

    def _note_size(self, message):
        self.message_sizes.append(len(message))

    def _refuse(self, route):
        self.strays.append(route.request.url)
        route.abort()


class Lab:
    """A JupyterLab whose settings, notebooks and runtime files are all under one folder."""

    def __init__(self, folder, origin, token):
        self.folder, self.origin, self._token = folder, origin, token

    def open(self, page, cells):
        """Opens a new notebook of these cells, waits until its kernel is ready, and returns its file."""
        name = f"{secrets.token_hex(4)}.ipynb"
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / name)
        self.reopen(page, self.folder / name)
        return self.folder / name

    def reopen(self, page, file):
        page.goto(f"{self.origin}/doc/tree/{file.name}?token={self._token}&reset")
        idle = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        page.wait_for_function(idle)


def run_in_kernel(page, code):
    """Runs code in the open notebook's kernel, and returns what it printed."""
    script = """async (code) => {
        const future = jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({ code });
        let printed = "";
        future.onIOPub = ({ content }) => (printed += content.name === "stdout" ? content.text : "");
        return { ...(await future.done).content, printed };
    }"""
    reply = page.evaluate(script, code)
    assert reply["status"] == "ok", f"{reply.get('ename')}: {reply.get('evalue')}"
    return reply["printed"]


def run_command(page, command, **arguments):
    page.evaluate(
        "async ([id, args]) => { await jupyterapp.commands.execute(id, args); }", [command, arguments]
    )


@contextlib.contextmanager
def jupyter_lab(folder):
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        file = folder / "config/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    token = secrets.token_hex(16)
    homes = {f"JUPYTER_{kind.upper()}_DIR": str(folder / kind) for kind in ("config", "data", "runtime")}
    environment = {**os.environ, **homes, "JUPYTER_TOKEN": token, "IPYTHONDIR": str(folder / "ipython")}
    environment["PYTHONPATH"] = str(REPOSITORY)
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--ServerApp.root_dir={folder}",
        "--ServerApp.terminals_enabled=False",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (folder / "lab.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            yield Lab(folder, f"http://127.0.0.1:{_port_of(server, folder)}", token)
        finally:
            server.terminate()
            try:
                server.wait(60)
            finally:
                server.kill()


def _port_of(server, folder):
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((folder / "runtime" / f"jpserver-{server.pid}.json").read_text())["port"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(folder / 'lab.log').read_text()}")
