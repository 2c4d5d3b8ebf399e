"""Private parts of modules and of dispatch that experts need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from parakit.tensors.compat.fakes import Interceptor


@contextmanager
def standing_in(tensors: Mapping[nn.Module, Mapping[str, Tensor]]) -> Iterator[None]:
    """Within it modules have these tensors in the places of their parameters and buffers.

    They are in the modules' own tables, since peft takes a parameter out of there and puts it back.
    """
    before = {module: (module._parameters, module._buffers) for module in tensors}
    try:
        for module, (params, buffers) in before.items():
            new = tensors[module]
            vars(module)["_parameters"] = {name: new.get(name, old) for name, old in params.items()}
            vars(module)["_buffers"] = {name: new.get(name, old) for name, old in buffers.items()}
        yield
    finally:
        for module, (params, buffers) in before.items():
            for name in buffers:
                if (now := module._buffers.get(name)) is not None and name not in tensors[module]:
                    buffers[name] = now
                elif now is not None and now is not tensors[module][name]:
                    tensors[module][name].copy_(now.detach())
            vars(module).update(_parameters=params, _buffers=buffers)


def outside_modes() -> AbstractContextManager[Any]:
    """Within it tensors have real values and are not counted, even during a dry run."""
    return _disable_current_modes()


def is_fake(tensor: Tensor) -> bool:
    """Whether this is a tensor of a dry run, whose values may be unknown."""
    modes = _get_current_dispatch_mode_stack()
    return isinstance(tensor, FakeTensor) or any(isinstance(mode, Interceptor) for mode in modes)
