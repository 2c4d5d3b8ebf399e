"""CUDA tensors on their way to and from files, and scripts under torchrun."""

import subprocess
import sys

import psutil
import pytest
import torch

import parakit as pk
from tests.checkpoint.helpers import make_model, train

pytestmark = pytest.mark.gpu
SAVES = {"save": pk.save, "save_async": lambda *given: pk.save_async(*given).result()}


@pytest.mark.parametrize("save", SAVES)
def test_a_model_and_its_fused_optimizer_come_back(tmp_path, save):
    def make(seed):
        model = make_model(seed, width=3000).cuda()
        return {"model": model, "optim": torch.optim.Adam(model.parameters(), fused=True)}

    run = make(0)
    with torch.device("cuda"):
        train(*run.values())
    SAVES[save](tmp_path, run)
    for key, value in pk.load(tmp_path, make(1)).items():
        found, expected = (x.state_dict().get("state", x.state_dict()) for x in (value, run[key]))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("save", SAVES)
def test_a_save_waits_for_queued_kernels(tmp_path, save):
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.zeros(50_000_000, device="cuda")
        torch.cuda._sleep(10**9)
        SAVES[save](tmp_path, {"w": weight.add_(1)})
    assert pk.load(tmp_path)["w"].unique().tolist() == [1]


def test_a_load_waits_for_queued_kernels(tmp_path):
    pk.save(tmp_path, {"w": torch.ones(50_000_000)})
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.zeros(50_000_000, device="cuda")
        torch.cuda._sleep(10**9)
        before = weight.sum()
        pk.load(tmp_path, {"w": weight})
        assert (before.item(), weight.unique().tolist()) == (0, [1])


@pytest.mark.parametrize("save", SAVES)
def test_odd_tensors_come_back(tmp_path, save):
    state = {
        "flag": torch.tensor([True, False, True]),
        "scalar": torch.tensor(3.5, dtype=torch.float64),
        "strided": torch.randn(3001, 2999).T,
        "half": torch.randn(7).bfloat16(),
        "complex": torch.randn(5, dtype=torch.complex128),
        "empty": torch.ones(0, 3),
    }
    SAVES[save](tmp_path, {name: each.cuda().conj() for name, each in state.items()})
    state["complex"] = state["complex"].conj()
    loaded = pk.load(tmp_path, {name: torch.zeros_like(each, device="cuda") for name, each in state.items()})
    torch.testing.assert_close(loaded, state, rtol=0, atol=0, check_device=False)


def test_a_load_casts_as_the_cpu_does(tmp_path):
    weight = torch.randn(3001, 2999)
    pk.save(tmp_path, {"w": weight})
    target = torch.zeros(2999, 3001, dtype=torch.bfloat16, device="cuda").T
    assert torch.equal(pk.load(tmp_path, {"w": target}, cast=True)["w"].cpu(), weight.bfloat16())


def test_a_background_save_pins_one_copy_and_gives_it_back(tmp_path):
    nbytes = (1 << 28) + (1 << 20)  # Torch's allocator would take twice as much.
    state = {"w": torch.ones(nbytes, dtype=torch.uint8, device="cuda")}
    pk.save_async(tmp_path / "small", {"w": state["w"][:8]}).result()
    pk.release_buffers()
    before = psutil.Process().memory_info().rss
    for name in ("first", "second"):
        pk.save_async(tmp_path / name, state).result()
    assert psutil.Process().memory_info().rss - before == pytest.approx(nbytes, rel=0.15)
    pk.release_buffers()
    assert psutil.Process().memory_info().rss - before < 0.15 * nbytes


SCRIPT = """
import os, sys, torch, torch.distributed as dist, parakit as pk
rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
if gpus < 2:
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
dist.init_process_group("nccl")
model = pk.shard(torch.nn.Linear(4, 4), pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp"))
assert model.weight.device == torch.device("cuda", rank % gpus)
model(torch.ones(4, device="cuda")).sum().backward()
pk.save(sys.argv[1], {"model": model, "grad": model.bias.grad, "on the cpu": torch.ones(2)})
pk.load(sys.argv[1], {"model": model})
dist.destroy_process_group()
"""


def test_a_script_with_plain_nccl_and_no_chosen_device_trains_and_saves(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    subprocess.run([*torchrun, *meeting, tmp_path / "script.py", tmp_path / "ckpt"], check=True, timeout=120)
    assert pk.load(tmp_path / "ckpt")["grad"].tolist() == [1] * 4
