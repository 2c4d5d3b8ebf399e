"""The order of work in torch's pipeline schedules, read without stages or processes."""

from __future__ import annotations

from typing import Any

# A backward pass for the inputs alone ("I") leaves the weights' gradients to a later "W".
_KINDS = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}


def torch_order(
    name: str, ranks: int, stages_per_rank: int, microbatches: int
) -> list[list[tuple[str, int]]]:
    """For each rank, the kind and the stage of each action. A stage takes its microbatches in turn.

    It may list more microbatches than were asked for: some schedules take only certain numbers.
    """
    from torch.distributed.pipelining import schedules

    microbatches = max(microbatches, ranks if stages_per_rank == 1 else 1)
    while microbatches % (rounds := max(1, microbatches // ranks)):
        microbatches += 1
    schedule: Any = object.__new__(getattr(schedules, name))
    vars(schedule).update(
        pp_group_size=ranks,
        n_local_stages=stages_per_rank,
        num_stages=ranks * stages_per_rank,
        _num_stages=ranks * stages_per_rank,
        _n_microbatches=microbatches,
        number_of_rounds=rounds,
        microbatches_per_round=microbatches // rounds,
    )
    if isinstance(schedule, schedules.PipelineScheduleSingle):
        by_rank = list((schedule._get_pipeline_order() or {}).values())
    else:
        by_rank = [schedule._calculate_single_rank_operations(rank) for rank in range(ranks)]
    return [
        [
            (_KINDS[action.computation_type.value], action.stage_index)
            for action in actions
            if action is not None and action.computation_type.value in _KINDS
        ]
        for actions in by_rank
    ]
