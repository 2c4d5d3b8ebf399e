"""Private parts of DataLoader's iterators."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter


class LoaderRun:
    """One iteration over a DataLoader. It can still be asked after the loop has ended."""

    def __init__(self, iterator: _BaseDataLoaderIter) -> None:
        self._fields = vars(iterator)  # Holding the iterator itself would keep its workers alive.

    @staticmethod
    def calling() -> LoaderRun | None:
        """The one from whose code this call comes."""
        frame = inspect.currentframe()
        while frame is not None:
            subject = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
            if isinstance(subject, _BaseDataLoaderIter):
                return LoaderRun(subject)
            frame = frame.f_back
        return None

    @property
    def prefetched(self) -> int:
        """How many batches it has ordered from its workers and not handed out."""
        return self._fields.get("_send_idx", 0) - self._fields.get("_rcvd_idx", 0)

    @property
    def is_in_order(self) -> bool:
        return self._fields.get("_in_order", True)

    def wrap_collate(self, wrap: Callable[[Any, Any], Any]) -> None:
        """Until its workers start, this has it collate with `wrap(its function, its dataset)`."""
        self._fields["_collate_fn"] = wrap(self._fields["_collate_fn"], self._fields["_dataset"])
