"""Pipelines, sequences, contexts and experts on a device, each beside one plain process on it."""

import pytest

from tests.gpu.conftest import modes
from tests.mixes import cases

KINDS = ("pp", "ep", "cp", "sp")


@modes(2)
@pytest.mark.parametrize("mix", KINDS)
def test_five_clipped_steps_equal_one_process(ranks, mix):
    ranks.run(cases.trains, mix)


@modes(2, ways=("nccl", "shared"))
@pytest.mark.parametrize("mix", KINDS)
def test_a_folder_of_transformers_is_loaded_trained_and_written(ranks, mix, tmp_path):
    """In float32 attention is fused, and has other kernels than on the CPU."""
    ranks.run(cases.fine_tunes, mix, tmp_path)


@modes(4, ways=("nccl", "shared"))
@pytest.mark.parametrize("mix", ["pp+dp", "pp+ep", "dp+cp", "ep+sp"])
def test_mixed_precision_passes_the_check(ranks, mix):
    ranks.run(cases.computes_in_bfloat16, mix)


@modes(4, ways=("nccl", "shared"))
@pytest.mark.parametrize("mix", ["pp+tp", "ep+cp", "cp+sp"])
def test_recomputing_changes_nothing(ranks, mix):
    ranks.run(cases.recomputes, mix)
