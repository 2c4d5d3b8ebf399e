"""The copy of a state's bytes that a background save writes while training goes on."""

from __future__ import annotations

import mmap
import weakref

import torch

from parakit.checkpoint.io.bounce import region, resolved
from parakit.errors import CheckpointError

_ALIGNMENT = 64


class _Buffer:
    """Host memory of just the size asked for, which returns to the system with its last user.

    Torch's pinned allocator rounds up to a power of two, and keeps every block that it has given out.
    """

    def __init__(self, nbytes: int) -> None:
        memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
        # A fork, such as a DataLoader's worker, would copy every pinned page.
        if hasattr(mmap, "MADV_DONTFORK"):
            memory.madvise(mmap.MADV_DONTFORK)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self._is_pinned = False

    def pin(self) -> None:
        if self._is_pinned:
            return
        if int(failure := torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), len(self.bytes), 1)):
            raise CheckpointError(
                f"Cannot pin {len(self.bytes):,} bytes of host memory for a background save ({failure}). "
                "Use pk.save, which needs no copy of the state."
            )
        self._is_pinned = True
        weakref.finalize(self, _unpin, self.bytes).atexit = False


def _unpin(pinned: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(pinned.data_ptr())


_spare: list[_Buffer] = []


class Snapshot:
    """The bytes of each list of tensors, in `files`. After `release` its buffer serves the next snapshot."""

    def __init__(self, files: list[list[torch.Tensor]]) -> None:
        sizes = [sum(tensor.nbytes for tensor in tensors) for tensors in files]
        rooms = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        devices = {tensor.device for tensors in files for tensor in tensors if tensor.is_cuda}
        self._held = [_take_spare(sum(rooms)) or _Buffer(sum(rooms))]
        if devices:
            self._held[0].pin()
        buffer, start = self._held[0].bytes, 0
        self.files: list[memoryview] = []
        try:
            for tensors, size, room in zip(files, sizes, rooms, strict=True):
                position = start
                for tensor in tensors:
                    copy = region(buffer, position, tensor.dtype, tensor.shape)
                    copy.copy_(resolved(tensor) if tensor.is_cuda else tensor, non_blocking=tensor.is_cuda)
                    position += tensor.nbytes
                self.files.append(buffer.numpy().data[start : start + size])
                start += room
        finally:
            for device in devices:
                torch.cuda.current_stream(device).synchronize()

    def release(self) -> None:
        if self._held:
            _spare[:], self._held, self.files = self._held, [], []


def _take_spare(nbytes: int) -> _Buffer | None:
    """One that does not fit is let go before another is made, since two at once may be too much."""
    try:
        buffer = _spare.pop()
    except IndexError:
        return None
    return buffer if len(buffer.bytes) >= nbytes else None


def release_buffers() -> None:
    """Gives back the host memory that `save_async` keeps for its next copy, which is pinned on a GPU.

    The next background save stalls for longer, since it has to allocate again.

    >>> pk.save_async("ckpt", {"w": torch.ones(4)}).result()
    >>> pk.release_buffers()
    """
    _spare.clear()
