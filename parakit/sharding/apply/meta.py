"""Tensors that came from the meta device: marked as blank, and checked before the model first runs."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.text import format_count
from parakit.planning.dry_run import fold_name
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.tensors import recovery
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.groups import gather_values, group_of

_SAMPLE = 8


def blank(like: Tensor, device: torch.device) -> Tensor:
    """A tensor of that shape and dtype, full of a NaN or an integer that no one would choose."""
    data = torch.full((like.numel() * like.itemsize,), _filler(like), dtype=torch.uint8, device=device)
    return data.view(like.dtype).view(like.shape).detach()


def is_blank(tensor: Tensor) -> bool:
    """Whether this rank's piece has yet to be filled."""
    flat = local_tensor(tensor).detach().reshape(-1)
    if not flat.numel():
        return False
    if not flat.is_floating_point():
        return bool((flat.view(torch.uint8) == _filler(flat)).all())
    ends = torch.stack([flat[0], flat[-1]])
    if isinstance(tensor, nn.Parameter):  # Arithmetic on a blank gives some other NaN.
        return bool(ends.float().isnan().any())
    return bool((ends.view(torch.uint8).view(2, -1) == _filler(flat)).all(dim=1).any())


def _filler(tensor: Tensor) -> int:
    return 0xFF if tensor.is_floating_point() else 0xA5


class FilledCheck:
    """A forward pre-hook that refuses, on every rank, a model that is not filled or is filled wrongly."""

    def __init__(self, resolved: Resolved, watched: list[Placed]) -> None:
        self._names, self._watched = resolved.names, watched
        self._ranks = sorted(resolved.plan.mesh.ranks)
        self._has_passed = self._all_know = False
        recovery.register(self)

    def reset_after_fault(self) -> None:
        """The fault may have come when only some of the ranks had passed."""
        self._all_know = False

    @torch.compiler.disable
    def __call__(self, *_: object) -> None:
        if self._all_know:
            return
        reports = gather_values(None if self._has_passed else self._report(), group_of(self._ranks))
        if all(reports):
            self._check_filled(sorted({name for report in reports if report for name in report[0]}))
            self._check_pieces([report[1] for report in reports if report])
        self._has_passed = self._all_know = True

    def _report(self) -> tuple[list[str], list[Any]]:
        unfilled = [placed.name for placed in self._watched if is_blank(placed.current())]
        for module, prefix in self._names.items():
            loose = (
                name for name, value in vars(module).items() if isinstance(value, Tensor) and value.is_meta
            )
            unfilled += [f"{prefix}.{name}".removeprefix(".") for name in loose]
        pieces = (local_tensor(placed.current()).detach().reshape(-1) for placed in self._watched)
        return unfilled, [tuple(piece[:_SAMPLE].tolist()) for piece in pieces]

    def _check_filled(self, unfilled: list[str]) -> None:
        if unfilled:
            raise ShardingError(
                f"The model was built on the meta device, and {format_count(len(unfilled), 'tensor')} never "
                f"got values: {_listed(unfilled)}. Load a checkpoint with pk.load(path, "
                "{'model': model}), or shard with init=True. A tensor that no checkpoint holds and no "
                "reset_parameters() fills needs a function as `init`, or an assignment after pk.shard."
            )

    def _check_pieces(self, samples: list[list[Any]]) -> None:
        """Finds what a random initialiser does when each rank runs it on its own piece."""
        differing, repeating, split = [], [], 0
        for placed, *starts in zip(self._watched, *samples, strict=True):
            by_box: dict[Any, set[Any]] = {}
            for rank, start in zip(self._ranks, starts, strict=True):
                if placed.is_parameter and (boxes := placed.spec.boxes(rank)):
                    by_box.setdefault(boxes, set()).add(start)
            varied = [start for held in by_box.values() for start in held if len(set(start)) == _SAMPLE]
            split += len(varied) > 1
            if any(len(held) > 1 for held in by_box.values()):
                differing.append(placed.name)
            elif len(set(varied)) < len(varied):
                repeating.append(placed.name)
        advice = "That comes of initialising a model after pk.shard. Use pk.shard(model, plan, init=True)."
        if differing:
            raise ShardingError(f"The ranks' copies of {_listed(differing)} differ. {advice}")
        if 2 * len(repeating) > split:
            raise ShardingError(f"The ranks' pieces of {_listed(repeating)} repeat each other. {advice}")
        if repeating:  # A few weights may have been copied on purpose.
            warnings.warn(
                f"The ranks' pieces of {_listed(repeating)} repeat each other. {advice}", stacklevel=2
            )


def _listed(names: list[str]) -> str:
    folded = names if len(names) <= 6 else list(dict.fromkeys(map(fold_name, names)))
    return ", ".join(map(repr, folded[:6])) + (" and more" if len(folded) > 6 else "")
