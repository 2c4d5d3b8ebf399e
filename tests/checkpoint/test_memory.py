"""Copies through the reused buffers, the memory that they take, and progress."""

from pathlib import Path

import pytest
import torch

import parakit as pk
from parakit.checkpoint.io import bounce, progress


@pytest.mark.slow
def test_a_bounce_keeps_the_order_of_more_data_than_its_buffers_hold():
    count = bounce.BUFFER_BYTES // 4
    tensors = [
        torch.arange(size, dtype=torch.int32).view(-1, 2).T for size in (6, count, 10, 3 * count + 2, 4)
    ]
    buffers = bounce.Bounce(torch.device("cpu"))
    streamed = b"".join(b"".join(batch) for batch in buffers.download(tensors))
    assert streamed == b"".join(tensor.numpy().tobytes() for tensor in tensors)
    target, values = torch.zeros(3 * count, dtype=torch.int64), torch.arange(3 * count, dtype=torch.int32)
    for part, given in zip(target.split(100_000), values.split(100_000), strict=True):
        buffers.upload(part, given.numpy().view("u4"), torch.int32)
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
