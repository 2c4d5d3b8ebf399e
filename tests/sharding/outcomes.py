"""Many cases in one start of ranks, each a test of its own."""

import traceback
from datetime import timedelta

import pytest
import torch.distributed as dist


def outcomes(cases):
    """By name, None or the failure. A failure that leaves other ranks waiting ends the whole start."""
    meeting, results = dist.new_group(), {}
    for name, case in cases.items():
        try:
            case()
            results[name] = None
        except (Exception, pytest.fail.Exception):
            results[name] = f"In the case {name!r}: {traceback.format_exc()}"
            try:
                dist.barrier(meeting, async_op=True).wait(timedelta(seconds=20))
            except RuntimeError:
                raise AssertionError(results[name]) from None
        else:
            dist.barrier(meeting)
    return results


def assert_passed(by_rank, case):
    for results in by_rank:
        assert results[case] is None, results[case]
