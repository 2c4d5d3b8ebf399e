"""The kinds of layer that Colwise and Rowwise can split, and what stands in the way."""

from __future__ import annotations

from typing import TypeGuard

from torch import nn

_REFUSED_TABLE_OPTIONS = {
    "sparse": "a DTensor cannot have a sparse gradient",
    "max_norm": "it rewrites rows during the forward pass",
    "scale_grad_by_freq": "it depends on how the batch is divided among the ranks",
}


def is_transposed(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D: a linear layer whose weight is (inputs, outputs)."""
    return _base_of(module) not in (None, nn.Linear)


def is_linear(module: nn.Module) -> bool:
    """Whether this is an nn.Linear or a Conv1D."""
    return _base_of(module) is not None


def is_table(module: nn.Module) -> TypeGuard[nn.Embedding | nn.EmbeddingBag]:
    """Whether this is an Embedding or an EmbeddingBag."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def widths(module: nn.Module) -> tuple[int, int]:
    """A linear layer's numbers of inputs and outputs."""
    rows, columns = module.get_parameter("weight").shape
    return (rows, columns) if is_transposed(module) else (columns, rows)


def linear_obstacle(module: nn.Module) -> str | None:
    """Why this module cannot be split as a linear layer, and the way out. None if it can."""
    kind, base = type(module).__name__, _base_of(module)
    if base is None:
        return (
            f"it is a {kind}, and styles split Linear, Conv1D, Embedding and EmbeddingBag. Name the layers "
            "within it, or give one of its parameters a Layout."
        )
    own = dict(module.named_parameters(recurse=False))
    if type(module).forward is not base.forward or "forward" in vars(module):
        problem = f"this {kind} has a forward of its own, which the split layer would drop"
    elif "weight" not in own or (getattr(module, "bias", None) is not None and "bias" not in own):
        problem = "its weight or bias is computed from other parameters"
    elif kind == "NonDynamicallyQuantizableLinear":
        problem = "nn.MultiheadAttention reads its weight without calling it"
    else:
        return None
    return (
        f"{problem}. Leave it out of the plan, or give its parameters a Layout by name, which stores them "
        "split and gathers them for use."
    )


def table_obstacle(module: nn.Module, *, keeps_forward: bool = False) -> str | None:
    """Why this table cannot be split, and the way out. None if it can."""
    for option, reason in _REFUSED_TABLE_OPTIONS.items():
        if (value := getattr(module, option)) is not None and value is not False:
            return f"it has {option}={value}, and {reason}. Build it without {option}."
    if not keeps_forward and type(module).forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
        return (
            f"{type(module).__name__} has its own forward, which sharding would replace. Move that code to "
            "a module that holds a plain table, or leave the table out of the plan."
        )
    return None


def _base_of(module: nn.Module) -> type[nn.Module] | None:
    # By name, so that transformers need not be installed.
    for kind in type(module).__mro__:
        if kind is nn.Linear or (kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")):
            return kind
    return None
