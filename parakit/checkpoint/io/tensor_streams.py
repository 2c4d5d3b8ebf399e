"""Live tensors as a Stream, of which any thread may take any part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from parakit.checkpoint.io.memory import stream_of
from parakit.checkpoint.io.streams import Extents, Stream, boxes_of_bytes
from parakit.geometry.box import Box


def tensor_stream(tensors: Sequence[torch.Tensor]) -> Stream:
    """The bytes of these tensors, each in row-major order, once the work that is queued on them is done."""
    sizes = [tensor.nbytes for tensor in tensors]
    extents = Extents(sizes)
    # Other threads know nothing of this one's CUDA stream.
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()

    def views(start: int, stop: int) -> Iterator[torch.Tensor]:
        for index, first, end in extents.within(start, stop):
            tensor = tensors[index]
            if end - first == sizes[index]:
                yield tensor
            else:
                boxes = boxes_of_bytes(Box.whole(tensor.shape), tensor.element_size(), first, end)
                yield from (tensor[box.slices] for box in boxes)

    return lambda start, stop, position: stream_of(views(start, stop), position)
