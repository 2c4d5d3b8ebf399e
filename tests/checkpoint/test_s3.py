"""Checkpoints in a real object store. `make test-s3` runs these."""

import collections
import os
import secrets
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import parakit as pk
from tests.checkpoint import s3_server
from tests.checkpoint.foreign.support import assert_same, dcp_save, noise

pytestmark = [pytest.mark.s3, pytest.mark.slow]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    import fsspec

    with (
        s3_server.seaweedfs(tmp_path_factory.mktemp("s3")) as (process, port),
        pytest.MonkeyPatch.context() as patch,
    ):
        proxy = s3_server.Proxy(port)
        proxy.process, proxy.environment = process, s3_server.environment(proxy.server_port)
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in proxy.environment.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": proxy.environment["AWS_ENDPOINT_URL"]})
        proxy.fs = fsspec.filesystem("s3", use_listings_cache=False)
        proxy.fs.mkdir("bucket")
        yield proxy
        proxy.shutdown()


@pytest.fixture
def url(server):
    server.fault = lambda method, path: None
    return f"s3://bucket/{secrets.token_hex(4)}/my ckpt é"


def state_of(seed, rows=64):
    return {"model": {"w": noise(rows, 1024, seed=seed), "b": noise(5, seed=seed)}, "step": seed}


LARGE = 10_000  # rows; 41 MB, so that an upload has several parts


def test_the_server_is_on_loopback_only(server):
    listening = [c for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {s3_server.HOST}


def test_overwrite_commits_last_and_spares_committed_files(server, url):
    pk.save(url, state_of(1))
    old = {path.rpartition("/")[2] for path in server.fs.ls(url)} - {"parakit.json"}
    with pytest.raises(pk.CheckpointError, match="overwrite=True"):
        pk.save(url, state_of(2))
    server.requests.clear()
    pk.save_async(url, state_of(2), overwrite=True).result()
    changes = [
        (method, path.rpartition("/")[2]) for method, path in server.requests if method not in ("GET", "HEAD")
    ]
    (method, new), commit, removal = changes
    assert (method, commit, removal) == ("PUT", ("PUT", "parakit.json"), ("DELETE", *old))
    assert new not in old
    for path in (url, f"{url}/", f"{url}/parakit.json"):
        assert_same(pk.load(path), state_of(2))
    assert not pk.open_checkpoint(url).verify().stray_files


def on_ranks(variables, url, dim, saving):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(variables)
    layout = pk.Layout(pk.Mesh(dp=torch.distributed.get_world_size()), *[None] * dim, "dp")
    state = {"w": pk.distribute(noise(101, 3000) * saving, layout)}
    if saving:
        return pk.CheckpointManager(url).save(5, state)
    return pk.CheckpointManager(url).load(state), torch.equal(state["w"].full_tensor(), noise(101, 3000))


def test_resharding_on_ranks(server, url, run_ranks):
    run_ranks(2, on_ranks, server.environment, url, 0, True)
    assert run_ranks(3, on_ranks, server.environment, url, 1, False) == [(5, True)] * 3


def test_manager_prunes_and_falls_back(server, url):
    manager = pk.CheckpointManager(url, keep=2)
    for step in (1, 2, 3):
        manager.save(step, state_of(step))
    assert manager.steps() == [2, 3]
    with pytest.raises(pk.CheckpointError, match=r"such as .*step-00000003"):
        pk.open_checkpoint(url)
    (file,) = server.fs.glob(f"{manager.path_of(3)}/*.safetensors")
    server.fs.pipe_file(file, server.fs.cat_file(file)[:-9])
    state = state_of(0)
    with pytest.warns(UserWarning, match="truncated"):
        assert manager.load(state) == 2
    assert_same(state, state_of(2))


@pytest.mark.parametrize("moment", ["partNumber=2", "parakit.json"], ids=["mid upload", "before the commit"])
def test_kill_in_the_middle_of_a_save(server, url, moment):
    pk.save(url, state_of(1))
    code = f"from {__name__} import *; pk.save({url!r}, state_of(2, LARGE), overwrite=True)"
    saver = subprocess.Popen([sys.executable, "-c", code])

    def kill(method, path):
        if method == "PUT" and moment in path:
            saver.kill()
            return "busy"

    server.fault = kill
    assert saver.wait() == -9
    server.fault = lambda method, path: None
    assert_same(pk.load(url), state_of(1))
    pk.save(url, state_of(3), overwrite=True)
    assert len(server.fs.ls(url)) == 2


def test_transient_errors_are_retried(server, url):
    seen = collections.Counter()

    def first_attempts_fail(method, path):
        seen[method, path] += 1
        if seen[method, path] == 1:
            return "busy"
        return "cut" if method == "GET" and seen[method, path] in (2, 5, 9) else None

    server.fault = first_attempts_fail
    pk.save(url, state_of(1, LARGE))
    assert_same(pk.load(url), state_of(1, LARGE))
    assert any("partNumber" in path and count > 1 for (_, path), count in seen.items())


def test_reads_are_coalesced_and_concurrent(server, url, tmp_path):
    state = {f"t{number}": noise(64, 256, seed=number) for number in range(200)}
    dcp_save(state, tmp_path)
    server.fs.put(f"{tmp_path}/", f"{url}/dcp/", recursive=True)
    pk.save(f"{url}/native", state)
    for folder in ("dcp", "native"):
        server.requests.clear()
        assert_same(pk.load(f"{url}/{folder}"), state)
        assert len(server.requests) < 25
    checkpoint, together = pk.open_checkpoint(f"{url}/native"), threading.Barrier(4)
    checkpoint.read("t0")
    server.fault = lambda method, path: together.wait(60) and None  # 13 MB are four requests
    assert_same(pk.load(checkpoint), state)
    assert not together.broken


@pytest.mark.parametrize("format", ["dcp", "huggingface", "safetensors", "torch"])
def test_convert_within_the_store(url, format):
    pk.save(f"{url}/in", state := state_of(1, 5000)["model"])
    pk.convert(f"{url}/in", f"{url}/out", format=format, config={} if format == "huggingface" else None)
    assert_same(pk.load(f"{url}/out"), state)
    assert pk.diff(f"{url}/in", f"{url}/out").same


def test_what_is_not_there(url):
    with pytest.raises(pk.CheckpointError, match="There is no checkpoint at s3://"):
        pk.load(url)
    assert pk.CheckpointManager(url).load({}) is None
