"""`pk.log`: numbers from a training loop."""

from __future__ import annotations

import numbers
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from parakit.errors import ParakitError

Sink = Callable[[int, dict[str, Any]], None]
_OWN_COLUMNS = ("rank", "run", "time")
_last_step = -1


def log(step: int | None = None, **values: Any) -> None:
    """Records numbers, one-element tensors or short texts. It involves no other rank.

    On the ranks of a `Cluster` they feed a live chart and `cluster.metrics()`, and the call does not wait for
    the notebook or a GPU. Anywhere else, as under torchrun, they are printed. `step` defaults to the last
    one plus 1.

    >>> pk.log(step=3, loss=torch.tensor(0.25), phase="warm-up")
    step=3 loss=0.25 phase=warm-up
    """
    torch = sys.modules.get("torch")
    record = torch.compiler.disable(_record) if torch and torch.compiler.is_compiling() else _record
    record(step, values)


def _record(step: int | None, values: dict[str, Any]) -> None:
    global _last_step
    try:
        step = _last_step + 1 if step is None else operator.index(step)
    except TypeError:
        raise ParakitError(
            f"Cannot log at step {step!r}: a step is a whole number. Write pk.log(step=3, loss=loss), or "
            "pk.log(step=3, **values) for a dict."
        ) from None
    if not -(2**63) <= step < 2**63:
        raise ParakitError(f"Cannot log at step {step}: a step must fit into 64 bits.")
    _sink(step, {name: _scalar(name, value) for name, value in values.items()})
    _last_step = step


def send_logs_to(sink: Sink) -> None:
    """A sink gets plain numbers and texts, and the tensors that could not be read without waiting."""
    global _sink
    _sink = sink


def print_row(step: int, values: dict[str, Any]) -> None:
    words = [f"[rank {os.environ['RANK']}]"] if "RANK" in os.environ else []
    words.append(f"step={step}")
    for name, value in values.items():
        value = value.item() if hasattr(value, "item") else value
        words.append(f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}")
    print(" ".join(words) + "\n", end="", flush=True)  # One write, so that the ranks' lines stay whole.


_sink: Sink = print_row


def _scalar(name: str, value: Any) -> Any:
    if name in _OWN_COLUMNS:
        raise ParakitError(f"Cannot log {name!r}: the log has such a column of its own. Choose another name.")
    if type(value) in (float, int, bool, str) or value is None:
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_tensor(name, value)
    if isinstance(value, str):
        return str(value)
    if getattr(value, "size", None) == 1:  # NumPy's scalars and arrays.
        value = value.item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise ParakitError(
        f"Cannot log {name!r}: it is a {type(value).__name__}. Log a number, a text or a one-element tensor."
    )


def _from_tensor(name: str, tensor: Any) -> Any:
    if tensor.numel() != 1 or tensor.is_complex():
        raise ParakitError(
            f"Cannot log {name!r}: it is a {tensor.dtype} tensor of shape {tuple(tensor.shape)}. "
            f"Log one real number, such as {name}.mean()."
        )
    if hasattr(tensor, "placements"):
        if not all(each.is_replicate() for each in tensor.placements):
            raise ParakitError(
                f"Cannot log {name!r}: this rank holds only a part of it, {tensor.placements}, and logging "
                f"starts no collective. Call {name}.full_tensor() on every rank, and log that."
            )
        tensor = tensor.detach().to_local()
    return tensor.detach() if tensor.is_cuda else tensor.item()
