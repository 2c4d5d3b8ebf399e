"""A real S3-compatible server on loopback (SeaweedFS), and a proxy that makes it unreliable."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

HOST, KEY, SECRET = "127.0.0.1", "test-key", "test-secret"
_PREFIX = Path(__file__).resolve().parents[2] / ".venv" / "seaweedfs"


def environment(port):
    """Leaves the client no way to find any other endpoint or credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


def find_weed():
    """SeaweedFS's program: from PATH, or else installed from conda-forge into .venv."""
    if found := shutil.which("weed") or shutil.which("weed", path=_PREFIX / "bin"):
        return found
    installer = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    assert installer, "These tests need SeaweedFS. Put `weed` on PATH, or micromamba to install it with."
    options = ["-y", "-q", "-p", _PREFIX, "--override-channels", "-c", "conda-forge"]
    subprocess.run([installer, "create", *options, "seaweedfs"], check=True)
    return str(_PREFIX / "bin" / "weed")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def seaweedfs(folder):
    """Runs the server with its files in `folder`. Yields its process and its S3 port."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = {
        "dir": ".",
        "ip": HOST,
        "ip.bind": HOST,
        "s3.ip.bind": HOST,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 64,
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        **ports,
    }
    command = [find_weed(), "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not _is_listening(ports["s3.port"]):
            assert server.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        yield server, ports["s3.port"]
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on and lists them. `fault(method, path)` may answer "busy" or "cut" instead."""

    def __init__(self, upstream_port):
        super().__init__((HOST, 0), _Forwarder)
        self.upstream_port, self.requests, self.fault = upstream_port, [], lambda method, path: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients that are killed are part of the tests."""


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError("the client is gone")
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        if fault == "busy":
            status, headers, content = 503, [("Content-Length", "0")], b""
        else:
            with contextlib.closing(http.client.HTTPConnection(HOST, self.server.upstream_port)) as upstream:
                sent = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
                upstream.request(self.command, self.path, body, sent)
                response = upstream.getresponse()
                status, headers, content = response.status, response.getheaders(), response.read()
        self.send_response_only(status)
        for name, value in headers:
            is_chunked = name.lower() == "transfer-encoding"
            self.send_header(*(("Content-Length", len(content)) if is_chunked else (name, value)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        self.close_connection |= fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
