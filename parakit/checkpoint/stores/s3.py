"""S3, where one connection is slow: many of them, and the parts of a file uploaded side by side."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import fsspec

from parakit.checkpoint.stores import remote
from parakit.checkpoint.stores.interface import Writer
from parakit.checkpoint.stores.remote import RemoteStorage, retrying

UPLOAD_BYTES = 70 << 20
"""Under way at a time, for one file. The client holds a copy of as much."""


class S3Storage(RemoteStorage):
    def _options(self) -> dict[str, Any]:
        configured = fsspec.config.apply_config(fsspec.get_filesystem_class("s3"), {})
        # The client's default is 10. The user's own settings come first.
        return {
            "config_kwargs": {"max_pool_connections": remote.CONNECTIONS}
            | configured.get("config_kwargs", {})
        }

    def create(self, name: str, *, size: int, fsync: bool) -> Writer:
        if size <= remote.PART_BYTES:
            return super().create(name, size=size, fsync=fsync)
        return MultipartWriter(self._fs, self._key(name), size)


class MultipartWriter(Writer):
    """The parts that hold the first write are uploaded last, so that it can be rewritten."""

    can_rewrite_start = True

    def __init__(self, fs: Any, path: str, size: int) -> None:
        bucket, key, _ = fs.split_path(path)
        self._fs, self._part_bytes = fs, max(remote.PART_BYTES, size // remote.MOST_PARTS)
        self._most_under_way = max(2, UPLOAD_BYTES // self._part_bytes)
        self._upload = {"Bucket": bucket, "Key": key}
        self._upload["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        self._pool = ThreadPoolExecutor(self._most_under_way, "parakit-upload")
        self._under_way: deque[Future[bytearray]] = deque()
        self._tags: dict[int, str] = {}
        self._held: list[bytearray] = []
        self._held_count = self._part_count = self._filled = 0
        self._part = bytearray(self._part_bytes)

    def write(self, buffers: Sequence[bytes | memoryview]) -> None:
        self._held_count = self._held_count or sum(map(len, buffers)) // self._part_bytes + 1
        for buffer in buffers:
            data = memoryview(buffer)
            while count := min(len(data), self._part_bytes - self._filled):
                self._part[self._filled : self._filled + count] = data[:count]
                self._filled, data = self._filled + count, data[count:]
                if self._filled == self._part_bytes:
                    self._part, self._filled = self._hand_over(self._part) or bytearray(self._part_bytes), 0

    def rewrite_start(self, data: bytes) -> None:
        for part, start in zip(
            [*self._held, self._part], range(0, len(data), self._part_bytes), strict=False
        ):
            piece = data[start : start + self._part_bytes]
            part[: len(piece)] = piece

    def finish(self) -> None:
        try:
            if self._filled:
                del self._part[self._filled :]
                self._hand_over(self._part)
            for number, part in enumerate(self._held, 1):
                self._under_way.append(self._pool.submit(self._send, number, part))
            while self._under_way:
                self._under_way.popleft().result()
            parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except BaseException:
            self.abandon()
            raise
        self._pool.shutdown()

    def abandon(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        with suppress(Exception):
            self._fs.call_s3("abort_multipart_upload", **self._upload)

    def _hand_over(self, part: bytearray) -> bytearray | None:
        """Starts to upload a part. If it has to wait for an earlier one, it returns that one's memory."""
        self._part_count += 1
        if self._part_count <= self._held_count:
            self._held.append(part)
            return None
        spare = self._under_way.popleft().result() if len(self._under_way) >= self._most_under_way else None
        self._under_way.append(self._pool.submit(self._send, self._part_count, part))
        return spare

    def _send(self, number: int, part: bytearray) -> bytearray:
        self._tags[number] = self._call("upload_part", PartNumber=number, Body=part)["ETag"]
        return part

    def _call(self, method: str, **arguments: Any) -> Any:
        return retrying(self._fs.call_s3, method, **self._upload, **arguments)
