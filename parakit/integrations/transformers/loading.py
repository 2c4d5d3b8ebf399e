"""The public `load`: the engine's, with a Hugging Face folder presented as the state's models hold it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from parakit.checkpoint import loading
from parakit.checkpoint.formats.checkpoint import Checkpoint
from parakit.checkpoint.formats.reader import Backend

Load = TypeVar("Load", bound=Callable[..., Any])


class _Unusable(Checkpoint):
    """Raises when the load first uses it: there the ranks share their errors, so none is left waiting."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    @property
    def _backend(self) -> Backend:  # type: ignore[override]
        raise self._error


def _converting(engine: Load) -> Load:
    @wraps(engine)
    def load(path: Any, state: Any = None, **options: Any) -> Any:
        if state is None or "transformers.modeling_utils" not in sys.modules:
            return engine(path, state, **options)
        from parakit.integrations.transformers.presenting import presented

        try:
            shown = presented(path, state, options.get("rename"), cast=options.get("cast", False))
        except Exception as error:
            return engine(_Unusable(error), state, **options)
        if shown is None:
            return engine(path, state, **options)
        with shown.prepared():
            engine(Checkpoint(shown.checkpoint), shown.state, **options | {"rename": None})
        return state

    return cast(Load, load)


load = _converting(loading.load)
