"""Just enough of S3 for the real client, on loopback: it counts, delays and throttles what passes."""

import contextlib
import http.server
import os
import sys
import threading
import time
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import fsspec
import pytest
import torch.distributed as dist

from parakit.checkpoint.io.streams import Extents
from tests.checkpoint import s3_server

_PAGE_KEYS = 1000
_SMALLEST_PART = 5 << 20


def point_at(port, patch):
    """Leaves this process's S3 client no way to find any other endpoint or credentials."""
    variables = s3_server.environment(port)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        patch.delenv(name)
    for name, value in variables.items():
        patch.setenv(name, value)
    patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": variables["AWS_ENDPOINT_URL"]})


def mark():
    """Every rank calls it after a load. The bytes sent since the last mark go to `Store.sent_by_mark`."""
    if dist.get_rank() == 0:
        fsspec.filesystem("s3").pipe_file("bucket/mark", b"")
    dist.barrier()


@contextlib.contextmanager
def running(**settings):
    """A server, with this process pointed at it."""
    with Store(**settings) as store, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=store.serve_forever, args=(0.05,), daemon=True).start()
        point_at(store.server_port, patch)
        try:
            yield store
        finally:
            store.shutdown()


class Store(http.server.ThreadingHTTPServer):
    """One bucket. `on_request(method, key, query)` runs before each request, and may return a status."""

    request_queue_size = 512
    block_on_close = False

    def __init__(self, delay=0.0, bytes_per_second=None):
        super().__init__((s3_server.HOST, 0), _Handler)
        self.delay, self.bytes_per_second = delay, bytes_per_second
        self.objects, self.uploads, self.sent, self.lock = {}, {}, [], threading.Lock()
        self.on_request = lambda method, key, query: None
        self.refusal_of_conditions, self.sent_by_mark = None, []

    def put_folder(self, folder, prefix):
        for path in folder.iterdir():
            self.objects[f"{prefix}/{path.name}"] = path.read_bytes()

    def names_under(self, prefix):
        return sorted(key[len(prefix) + 1 :] for key in list(self.objects) if key.startswith(f"{prefix}/"))

    def round_trips(self, work):
        """How many in series `work` makes. All requests wait until no thread has more to ask."""
        waiting, count, is_done = [], 0, threading.Event()

        def hold(*request):
            waiting.append(released := threading.Event())
            released.wait(60)

        def release_when_still():
            nonlocal count
            looks = []
            while not is_done.wait(0.015):
                frames = sys._current_frames()
                del frames[threading.get_ident()]
                looks = [*looks[-2:], (len(waiting), [(id(f), f.f_lasti) for f in frames.values()])]
                if waiting and looks.count(looks[0]) == 3:
                    count += 1
                    for released in [waiting.pop() for _ in range(len(waiting))]:
                        released.set()

        self.on_request, clock = hold, threading.Thread(target=release_when_still)
        clock.start()
        try:
            work()
        finally:
            is_done.set()
            clock.join()
            self.on_request = lambda method, key, query: None
        return count

    def answer(self, method, key, query, headers, body):
        """A status, and the body of the reply."""
        if not key:
            return 200, self._listing(query) if method == "GET" else b""
        if key == "mark":
            self.sent_by_mark.append(sum(self.sent))
            self.sent.clear()
        if "uploads" in query:
            self.uploads[upload := os.urandom(8).hex()] = {}
            return 200, f"<Result><UploadId>{upload}</UploadId></Result>".encode()
        if "uploadId" in query:
            return self._multipart(method, key, query, body)
        if method == "PUT":
            if "If-None-Match" in headers and self.refusal_of_conditions:
                return _error(*self.refusal_of_conditions)
            if "If-None-Match" in headers and key in self.objects:
                return _error(412, "PreconditionFailed")
            self.objects[key] = body
            return 200, b""
        if method == "DELETE":
            self.objects.pop(key, None)
            return 204, b""
        if key not in self.objects:
            return _error(404, "NoSuchKey")
        data = self.objects[key]
        if "Range" in headers:
            first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
            if first >= len(data):
                return _error(416, "InvalidRange")
            data = data[first : last + 1]
        elif method == "GET":
            data = data[:]
        self.sent += [len(data)] * (method == "GET")
        return 206 if "Range" in headers else 200, data

    def _multipart(self, method, key, query, body):
        if method == "PUT":
            self.uploads[query["uploadId"]][int(query["partNumber"])] = body
            return 200, b""
        parts = [part for _, part in sorted(self.uploads.pop(query["uploadId"]).items())]
        if method == "POST":
            if any(len(part) < _SMALLEST_PART for part in parts[:-1]):
                return _error(400, "EntityTooSmall")
            self.objects[key] = _Parts(parts) if self.bytes_per_second else b"".join(parts)
        return 200, b"<Result></Result>"

    def _listing(self, query):
        prefix, found = query.get("prefix", ""), {}
        for key, data in self.objects.items():
            if key.startswith(prefix):
                name, slash, _ = key[len(prefix) :].partition(query.get("delimiter") or "\0")
                shown = escape(prefix + name + slash)
                folder = f"<CommonPrefixes><Prefix>{shown}</Prefix></CommonPrefixes>"
                file = f"<Contents><Key>{shown}</Key><Size>{len(data)}</Size></Contents>"
                found[shown] = folder if slash else file
        start = int(query.get("continuation-token", 0))
        stop = start + int(query.get("max-keys", _PAGE_KEYS))
        page = [found[name] for name in sorted(found)[start:stop]]
        if stop < len(found):
            page += [f"<IsTruncated>true</IsTruncated><NextContinuationToken>{stop}</NextContinuationToken>"]
        return f"<Result><KeyCount>{len(page)}</KeyCount>{''.join(page)}</Result>".encode()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Parts:
    """An object left in its parts. Joining a gigabyte takes seconds, which S3 does not spend."""

    def __init__(self, parts):
        self._parts, self._extents = parts, Extents(map(len, parts))

    def __len__(self):
        return self._extents.nbytes

    def __getitem__(self, wanted):
        pieces = self._extents.within(*wanted.indices(len(self))[:2])
        return b"".join(memoryview(self._parts[index])[start:stop] for index, start, stop in pieces)


def _error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        store, url, start = self.server, urlsplit(self.path), time.monotonic()
        key, query = unquote(url.path)[1:].partition("/")[2], dict(parse_qsl(url.query, True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = store.on_request(self.command, key, query)
        with store.lock:
            status, content = (
                _error(status, "AccessDenied")
                if status
                else store.answer(self.command, key, query, self.headers, body)
            )
        moved = len(body) + len(content) * (self.command != "HEAD")
        due = start + store.delay + moved / (store.bytes_per_second or float("inf"))
        time.sleep(max(0, due - time.monotonic()))
        self.send_response_only(status)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", '"tag"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve
