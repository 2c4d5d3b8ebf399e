"""Shows a callback each operator that runs on tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class OpWatcher(TorchDispatchMode):
    """Calls `seen(name, arguments, result, mutates)`. `arguments` go by name, and include the defaults."""

    def __init__(self, seen: Callable[[str, dict[str, Any], Any, bool], None]) -> None:
        super().__init__()
        self._seen = seen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, schema = func(*args, **(kwargs or {})), func._schema
        arguments = {argument.name: argument.default_value for argument in schema.arguments}
        arguments |= dict(zip(list(arguments), args, strict=False)) | (kwargs or {})
        self._seen(func.overloadpacket.__name__, arguments, result, schema.is_mutable)
        return result
