"""A part of a module, which a state can hold in place of the whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from parakit.checkpoint.state.live import module_entries
from parakit.errors import CheckpointError
from parakit.geometry.text import format_count


class Selection(nn.Module):
    """The entries of a model's state dict that `keep(name, value)` accepts, under their own names."""

    model: nn.Module

    def __init__(self, model: nn.Module, keep: Callable[[str, Any], bool]) -> None:
        super().__init__()
        vars(self).update(model=model)  # As a child, it would add its name to all others.
        self._keep = keep

    def state_dict(self, *, keep_vars: bool = False, prefix: str = "") -> dict[str, Any]:  # type: ignore[override]
        return {
            prefix + name: value.detach() if isinstance(value, Tensor) and not keep_vars else value
            for name, value in module_entries(self.model).by_name.items()
            if self._keep(name, value)
        }

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:  # type: ignore[override]
        raw, by_name = module_entries(self.model)
        keys = {name: key for key, name in zip(raw, by_name, strict=True) if self._keep(name, raw[key])}
        if strict and (odd := keys.keys() ^ state_dict.keys()):
            raise CheckpointError(f"{min(odd)!r} is in only one of the state dict and {self!r}.")
        self.model.load_state_dict({keys[n]: v for n, v in state_dict.items() if n in keys}, strict=False)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """All of the model's, so that an optimizer which also holds frozen ones finds their names."""
        names = {id(value): name for name, value in reversed(module_entries(self.model).by_name.items())}
        for name, parameter in self.model.named_parameters(recurse=recurse):
            yield f"{prefix}.{names.get(id(parameter), name)}".removeprefix("."), parameter

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        chosen = {id(value) for value in self.state_dict(keep_vars=True).values()}
        named = self.model.named_buffers(prefix, recurse, remove_duplicate)
        return ((name, buffer) for name, buffer in named if id(buffer) in chosen)

    def __repr__(self) -> str:
        return f"<{format_count(len(self.state_dict()), 'tensor')} of a {type(self.model).__name__}>"


def trainable(model: nn.Module, *, buffers: bool = True) -> nn.Module:
    """What trains in a model, to stand for it in a state that is saved or loaded, on any mesh.

    That is its parameters that require gradients, under the model's names. Persistent buffers come too,
    since training changes such things as a batch norm's statistics; `buffers=False` leaves them out.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 2))
    >>> pk.save("ckpt", {"model": pk.trainable(model)})
    >>> list(pk.open_checkpoint("ckpt").tensors)
    ['model.1.weight', 'model.1.bias']
    >>> _ = pk.load("ckpt", {"model": pk.trainable(model)})
    """
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"trainable takes a module, not a {type(model).__name__}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CheckpointError(
            f"No parameter of this {type(model).__name__} requires a gradient, so nothing would be saved or "
            "loaded. Unfreeze what is to train first; for a peft adapter, pass is_trainable=True."
        )
    return Selection(
        model, lambda _, value: value.requires_grad if isinstance(value, nn.Parameter) else buffers
    )
