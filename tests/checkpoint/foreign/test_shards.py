"""DCP's sharded safetensors record no whole shapes, so a missing file must be told from the others."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import parakit as pk
from tests.checkpoint.helpers import assert_same, raises

ROWS = {"a": 6, "b": 6, "few": 2, "one": 1}
WHOLE = {name: torch.arange(rows * 2.0).view(rows, 2) for name, rows in ROWS.items()}


def write(root):
    def save(name, state):
        parts = {key: part for part, key in enumerate([*WHOLE, "same"], start=1)}
        writer = dcp.HuggingFaceStorageWriter(str(root / name), parts, save_distributed=True)
        dcp.save(state | {"same": torch.ones(2)}, storage_writer=writer)

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    save("rows", {name: distribute_tensor(whole, mesh, [Shard(0)]) for name, whole in WHOLE.items()})
    save("stages", dict(list(WHOLE.items())[dist.get_rank() :: 3]))


def without(source, pattern):
    copy = source.with_name(f"{source.name} without {pattern.replace('*', '_')}")
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns(pattern))
    return copy


@pytest.mark.filterwarnings("ignore:.*may be incomplete")
def test_a_missing_shard_is_found_wherever_the_others_show_it(run_ranks, tmp_path):
    run_ranks(3, write, tmp_path)
    rows, stages = tmp_path / "rows", tmp_path / "stages"
    for folder in (rows, stages):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert_same(pk.load(folder), WHOLE | {"same": torch.ones(2)})

    with raises("shard-00003-model-00002-of-00005.safetensors is missing.*'b'"):
        pk.open_checkpoint(without(rows, "shard-00003-model-00002-*"))
    with raises("A file is missing"):
        pk.open_checkpoint(without(rows, "shard-00002-*"))
    with pytest.warns(UserWarning, match=r"no \*-00005-of-00005"):
        pk.open_checkpoint(without(rows, "*-00005-of-*"))
    with pytest.warns(UserWarning, match=r"no shard-00002-\*"):
        pk.open_checkpoint(without(stages, "shard-00002-model-*"))
    with pytest.warns(UserWarning, match=r"no \*-00003-of-00005"):
        pk.open_checkpoint(without(stages, "shard-00003-*"))

    # What is left without the last rank is what two ranks write for shorter tensors.
    two = without(rows, "shard-00003-*")
    with raises("shape: 'a'"):
        pk.load(two, {"a": torch.zeros(6, 2)})
    with pytest.warns(UserWarning, match="no shard-00002-model-00002-of-00005"):
        pk.open_checkpoint(without(two, "shard-00002-model-00002-*"))
