"""Which layers a style can split, and the layouts of their parameters."""

from __future__ import annotations

from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.sharding.plan.styles import Colwise, Style, Tablewise


def is_transposed(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D: a linear layer whose weight is (inputs, outputs)."""
    return _base_of(module) not in (None, nn.Linear)


def is_linear(module: nn.Module) -> bool:
    """Whether this is an nn.Linear or a Conv1D."""
    return _base_of(module) is not None


def widths(module: nn.Module) -> tuple[int, int]:
    """A linear layer's numbers of inputs and outputs."""
    rows, columns = module.get_parameter("weight").shape
    return (rows, columns) if is_transposed(module) else (columns, rows)


def linear_layouts(name: str, module: nn.Module, style: Style, mesh: Mesh) -> dict[str, Layout]:
    """The layouts of those parameters of a linear layer that a style splits."""
    kind, base = type(module).__name__, _base_of(module)
    if base is None:
        raise ShardingError(
            f"Cannot apply {style} to {name!r}: it is a {kind}, and styles split Linear, Conv1D, Embedding "
            "and EmbeddingBag. Name the layers within it, or give one of its parameters a Layout."
        )
    if isinstance(style, Tablewise):
        raise ShardingError(
            f"{style} is for embedding tables, but {name!r} is a {kind}. Use Colwise or Rowwise."
        )
    own = dict(module.named_parameters(recurse=False))
    has_bias = getattr(module, "bias", None) is not None
    if type(module).forward is not base.forward or "forward" in vars(module):
        problem = f"this {kind} has a forward of its own, which the split layer would drop"
    elif "weight" not in own or (has_bias and "bias" not in own):
        problem = "its weight or bias is computed from other parameters"
    elif kind == "NonDynamicallyQuantizableLinear":
        problem = "nn.MultiheadAttention reads its weight without calling it"
    else:
        outputs_first = not is_transposed(module)
        dims = (style.axis,) if isinstance(style, Colwise) == outputs_first else (None, style.axis)
        if isinstance(style, Colwise):
            _check_parts(name, style, widths(module)[1])
        bias = {"bias": Layout(mesh, style.axis)} if has_bias and isinstance(style, Colwise) else {}
        return {"weight": Layout(mesh, *dims), **bias}
    raise ShardingError(
        f"Cannot apply {style} to {name!r}: {problem}. Leave it out of the plan, or give its parameters a "
        "Layout by name, which stores them split and gathers them for use."
    )


def _check_parts(name: str, style: Colwise, outputs: int) -> None:
    if style.parts is not None and sum(style.parts) != outputs:
        raise ShardingError(
            f"The parts {style.parts} of {name!r} add up to {sum(style.parts)}, but it has {outputs} "
            "outputs. Give the width of each part."
        )


def _base_of(module: nn.Module) -> type[nn.Module] | None:
    # By name, so that transformers need not be installed.
    for kind in type(module).__mro__:
        if kind is nn.Linear or (kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")):
            return kind
    return None
