"""What can be told of a failed step afterwards, on a rank whose training nothing has watched."""

from __future__ import annotations

import gc
import traceback
from collections import Counter, defaultdict
from types import CodeType

import torch

from parakit.cluster.protocol.messages import Changes, Phase
from parakit.cluster.rank.frames import causes
from parakit.cluster.rank.recovery.updates import search
from parakit.tensors.compat import steps


def codes_in(error: BaseException | None) -> set[CodeType]:
    """The code that an exception, or one that led to it, has passed through."""
    return {frame.f_code for each in causes(error) for frame, _ in traceback.walk_tb(each.__traceback__)}


class Unwatched:
    """Stands in for `Training` without the guard. It patches nothing, and costs a sound cell nothing."""

    def begin(self, *, runs_code: bool) -> None:
        pass

    def progress(self, error: BaseException | None) -> dict[str, int]:
        return {"unfinished_step": steps.STEP_CODE in codes_in(error)}

    def phase(self, error: BaseException | None) -> Phase:
        codes = codes_in(error)
        return (
            "backward" if steps.BACKWARD_CODE in codes else "forward" if steps.FORWARD_CODE in codes else None
        )

    def changes(self) -> Changes:
        """How often each trained tensor has been changed in place, which a missed step leaves lower."""
        gc.collect()
        found, (by_hand, others) = Changes(defaultdict(Counter), {}), search()
        for tensor in by_hand + others:
            kind = (isinstance(tensor, torch.nn.Parameter), tuple(tensor.shape), str(tensor.dtype))
            found.copies[kind, None][steps.version_of(tensor)] += 1
        return found

    def rewind_random_state(self) -> None:
        pass
