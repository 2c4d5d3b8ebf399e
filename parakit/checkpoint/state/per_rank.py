"""A value of which every rank has its own."""

from __future__ import annotations

from typing import Any, Literal, get_args

from parakit.errors import CheckpointError
from parakit.geometry.text import format_ranks

Policy = Literal["error", "keep", "cycle", "gather"]

_NO_VALUE: Any = object()


class PerRank:
    """Marks a value that differs between ranks, such as an RNG state or a data loader's position.

    Each rank saves its own `value`, and gets it back. `on_resize` says what a load does when the number
    of ranks has changed: "error"; "keep" the value that the rank has now; "cycle" through the saved
    ones, so that rank r gets that of rank r % n; or "gather" all of them into a list.

    After `pk.load(path)` without a state, `by_rank` has the values of all ranks.

    >>> pk.save("ckpt", {"position": pk.PerRank(40)})
    >>> pk.load("ckpt", {"position": pk.PerRank(0)})["position"].value
    40
    """

    def __init__(self, value: Any = None, *, on_resize: Policy = "error") -> None:
        if on_resize not in get_args(Policy):
            choices = ", ".join(map(repr, get_args(Policy)))
            raise CheckpointError(f"on_resize={on_resize!r} is unknown. Use one of: {choices}.")
        self._value = value
        self.on_resize = on_resize
        self.by_rank: dict[int, Any] = {}

    @property
    def value(self) -> Any:
        """This rank's value."""
        if self._value is _NO_VALUE:
            raise CheckpointError(
                f"This PerRank was saved by {format_ranks(self.by_rank)}, and none of their values is this "
                "process's own. Choose from its .by_rank, or load into a PerRank with an on_resize policy."
            )
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value = value

    def __repr__(self) -> str:
        if self._value is _NO_VALUE:
            return f"<PerRank of {format_ranks(self.by_rank)}: see .by_rank>"
        return f"PerRank({self._value!r})"


def gathered(by_rank: dict[int, Any], own_rank: int | None) -> PerRank:
    """The values of all ranks, with that of `own_rank`, if there is one, as the value."""
    result = PerRank(_NO_VALUE if own_rank is None else by_rank.get(own_rank, _NO_VALUE))
    result.by_rank = by_rank
    return result
