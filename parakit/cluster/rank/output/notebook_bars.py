"""What a rank imports as `tqdm.notebook`. That module draws widgets, and a rank has no browser."""

from __future__ import annotations

from typing import Any

from tqdm import std


class tqdm_notebook(std.tqdm):
    """A text bar that takes the widget's options too."""

    def __init__(
        self, *args: Any, display: bool = True, ncols: int | str | None = None, **options: Any
    ) -> None:
        # A widget's width may be "100%" or "500px", and it never asks whether it writes to a terminal.
        options["disable"] = bool(options.get("disable"))
        super().__init__(*args, **options)


def tnrange(*args: int, **options: Any) -> tqdm_notebook:
    return tqdm_notebook(range(*args), **options)


tqdm, trange = tqdm_notebook, tnrange
