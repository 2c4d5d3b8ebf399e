"""Copies through the reused buffers, the memory that they take, and progress."""

from pathlib import Path

import pytest
import torch

import parakit as pk
from parakit.checkpoint.io import memory, progress
from parakit.checkpoint.io.streams import SLAB_BYTES
from tests.checkpoint.helpers import make_model, train


@pytest.mark.slow
def test_a_lane_keeps_the_order_of_more_data_than_its_buffers_hold():
    count = SLAB_BYTES // 4
    tensors = [
        torch.arange(size, dtype=torch.int32).view(-1, 2).T for size in (6, count, 10, 3 * count + 2, 4)
    ]
    lane = memory.Lane.of(torch.device("cpu"))
    streamed = b"".join(b"".join(batch) for batch in lane.download(tensors))
    assert streamed == b"".join(tensor.numpy().tobytes() for tensor in tensors)
    target, values = torch.zeros(3 * count, dtype=torch.int64), torch.arange(3 * count, dtype=torch.int32)
    for part, given in zip(target.split(100_000), values.split(100_000), strict=True):
        lane.upload(part, given)
    assert torch.equal(target, values.long())


def peak_rise(work):
    def peak():
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    work()
    return peak() - before


def save_and_load_large(path):
    strided, narrow = torch.ones(8192, 6144).T, torch.ones(6144, 8192, dtype=torch.bfloat16)
    pk.load, pk.save  # noqa: B018  Their imports are not counted.
    saving = peak_rise(lambda: pk.save(path, {"w": strided}, fsync=False))
    return saving, peak_rise(lambda: pk.load(path, {"w": narrow}, cast=True))


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's count of peak memory")
def test_not_even_a_strided_or_cast_tensor_is_copied_whole(run_ranks, tmp_path):
    assert max(run_ranks(1, save_and_load_large, tmp_path / "large")[0]) < 64e6
    for file in (tmp_path / "large").iterdir():
        file.unlink()


def test_progress_appears_when_asked_for_or_when_someone_has_waited(tmp_path, capsys, monkeypatch):
    pk.save(tmp_path, {"w": torch.ones(1000)}, fsync=False, progress=True)
    assert "Saving: 100%" in capsys.readouterr().err
    monkeypatch.setattr(progress, "_is_watched", lambda: True)
    pk.load(tmp_path)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_DELAY", 0)
    pk.load(tmp_path)
    assert "Loading: 100%" in capsys.readouterr().err


@pytest.mark.gpu
def test_cuda_tensors_go_through_the_pinned_buffers(tmp_path):
    def make(seed):
        model = make_model(seed, width=3000).cuda()
        return {"model": model, "optim": torch.optim.Adam(model.parameters(), fused=True)}

    run = make(0)
    with torch.device("cuda"):
        train(*run.values())
    pk.save(tmp_path / "now", run)
    pk.save_async(tmp_path / "behind", run).result()
    for name in ("now", "behind"):
        for key, value in pk.load(tmp_path / name, make(1)).items():
            found, expected = (x.state_dict().get("state", x.state_dict()) for x in (value, run[key]))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
