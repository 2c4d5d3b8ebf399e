"""An opened checkpoint of any format, as users see it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from parakit.checkpoint.formats.reader import Backend, Verification
from parakit.checkpoint.tree.nodes import SEQUENCES, Foreign, TorchValue, rebuild
from parakit.geometry.box import Box
from parakit.geometry.spec import ModelSpecs
from parakit.planning.chunks import Chunks, Source

if TYPE_CHECKING:
    import pandas as pd
    import torch


class Checkpoint(Source):
    """A checkpoint of which only the metadata has been read. Get one from `open_checkpoint`.

    `tensors` has the TensorSpec of each dotted name, and `ties` the name that each further name of a shared
    tensor is stored under. `checksummed` says whether a load reads whole checksum blocks.

    >>> pk.save("ckpt", {"model": {"weight": torch.eye(2)}, "step": 7})
    >>> checkpoint = pk.open_checkpoint("ckpt")
    >>> checkpoint.tensors["model.weight"].shape, checkpoint.values
    ((2, 2), {'step': 7})
    >>> checkpoint.read("model.weight").tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    >>> checkpoint.verify()
    <16 B in 1 file match their checksums>
    """

    def __init__(self, backend: Backend, opened_with: Mapping[str, object] | None = None, /) -> None:
        self._backend, self._opened_with = backend, opened_with or {}
        self.tensors, self.ties, self.checksummed = backend.tensors, backend.ties, backend.checksummed

    @property
    def path(self) -> str:
        """The absolute path or URL."""
        return self._backend.path

    @property
    def format(self) -> str:
        """One of "parakit", "dcp", "huggingface", "safetensors" and "torch"."""
        return self._backend.format

    @property
    def nbytes(self) -> int:
        """The bytes of all tensors, counting a shared one once."""
        return self._backend.nbytes

    @cached_property
    def values(self) -> dict[str, Any]:
        """Everything but the tensors, by dotted name. Nothing is unpickled: such a value is a placeholder."""
        return {name: _real(value, name) for name, value in self._backend.values.items()}

    @property
    def follows(self) -> Mapping[str, str]:  # type: ignore[override]
        """The parameter that each tensor of optimizer state belongs to, if the format records it."""
        return self._backend.follows

    def read(self, name: str, *, box: Box | None = None) -> torch.Tensor:
        """One whole tensor, or one box of it, on the CPU."""
        return self._backend.read(name, box=box)

    def verify(self, *, progress: bool | None = None) -> Verification:
        """Reads every byte, and raises a CheckpointError that lists the damage, if there is any.

        The result has `file_count`, `nbytes`, whether all of them were `checksummed`, and `stray_files`.
        Those do not harm parakit, but other readers would mix them in, so they also get a warning.
        """
        return self._backend.verify(progress=progress)

    def chunks(self, name: str) -> Chunks:
        """The chunks that a tensor is stored in: `ranks[i]` wrote `boxes[i]`, and `len` counts them."""
        return self._backend.chunks(name)

    def file_of(self, name: str, chunk: int) -> str:
        """The name of the file that holds the chunk with this number."""
        return self._backend.file_of(name, chunk)

    def to_frame(self) -> pd.DataFrame:
        """One row a tensor."""
        frame = ModelSpecs(self.tensors, ties=self.ties).to_frame()
        return frame.assign(chunks=[len(self.chunks(name)) for name in self.tensors])

    def __repr__(self) -> str:
        return f"<Checkpoint {self._backend.headline()}>"


def backend_of(checkpoint: Checkpoint) -> Backend:
    return checkpoint._backend


def _real(node: Any, path: str) -> Any:
    """A copy of a plain value, which imports torch only if it is one of torch's."""
    if isinstance(node, TorchValue):
        return node.resolve(path)
    if isinstance(node, Foreign) and node.content is not None:
        return _real(node.content, path)
    if isinstance(node, dict):
        return rebuild(node, ((_real(key, path), _real(child, path)) for key, child in node.items()))
    if isinstance(node, (*SEQUENCES, set, frozenset)):
        return rebuild(node, (_real(child, path) for child in node))
    return copy.copy(node)
