"""Ranks that two torchrun agents start on loopback."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import parakit as pk
from parakit.cluster.__main__ import call
from parakit.cluster.launching import handshake
from parakit.cluster.protocol.wire import Codec, Keys
from tests.cluster.kernel import PATIENCE, is_gone, wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def secret_file(path, text):
    path.write_text(text)
    path.chmod(0o600)
    return str(path)


def test_a_notebook_attaches_to_two_agents(kernel, tmp_path):
    address, store_port, secret = f"127.0.0.1:{free_port()}", free_port(), tmp_path / "secret"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={store_port}", "--local-addr=127.0.0.1"]
    rank_command = ["-m", "parakit.cluster", address, "--secret-file", str(secret)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    agents = [
        psutil.Popen([*command, f"--node-rank={node}", *rank_command], env=environment) for node in (0, 1)
    ]
    try:
        cells = [kernel.run(f"far = pk.Cluster.attach(2, {address!r}, secret_file={str(secret)!r}); far")]
        assert cells[0].result.startswith("<Cluster: 2 ranks on ")
        assert "rank 0 raised ZeroDivisionError" in kernel.fail(
            "%%ranks\nx = torch.ones(1); 1 / rank; dist.barrier()"
        )
        cells.append(kernel.run("%%ranks\nimport os; dist.all_reduce(x); x.item(), os.environ['GROUP_RANK']"))
        assert cells[1].stdout == "[rank 0] (2.0, '0')\n[rank 1] (2.0, '1')\n"

        family = [process for agent in agents for process in agent.children(recursive=True)]
        exposed = [each.cmdline() for each in family], [each.environ() for each in family], cells
        assert secret.read_text().strip() not in repr(exposed)
        assert secret.stat().st_mode & 0o777 == 0o600

        assert "rank 1 was killed by SIGKILL" in kernel.fail("%%ranks\nif rank: os.kill(os.getpid(), 9)")
        assert "torchrun started 2 ranks" in kernel.fail("far.restart(3)")
        assert kernel.run("far.restart(); far.pull('\"x\" in dir()')").result == "[False, False]"
        kernel.run("far.close()")
        assert [agent.wait(PATIENCE) for agent in agents] == [0, 0]
        wait_until(lambda: all(map(is_gone, family)))
    finally:
        for agent in agents:
            if agent.poll() is None:
                agent.terminate()


@pytest.mark.slow
def test_a_restart_after_a_lost_host_says_so_at_once_and_the_next_one_waits(tmp_path):
    address, secret = f"127.0.0.1:{free_port()}", secret_file(tmp_path / "secret", "a" * 32)
    command = [sys.executable, "-m", "parakit.cluster", address, "--secret-file", secret]
    environment = {**os.environ, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    hosts = [subprocess.Popen(command, env=environment)]
    try:
        with pk.Cluster.attach(1, address, secret_file=secret, timeout=10 * PATIENCE, device="cpu") as far:
            hosts[0].kill()
            wait_until(lambda: far.status().refusal)
            with pytest.raises(pk.ParakitError, match=r"Cannot restart rank 0: .* run again: torchrun"):
                far.restart()
            hosts.append(subprocess.Popen(command, env=environment))
            far.restart()
            assert far.pull("world_size") == [1]
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def call_when_listening(port, secret, hello):
    channels = []

    def connected():
        try:
            channels.append(call(("127.0.0.1", port), secret, hello))
        except ConnectionRefusedError:
            return False
        return True

    wait_until(connected)
    return channels[0]


@pytest.mark.slow
def test_a_wrong_secret_is_turned_away_and_a_wrong_size_is_named(tmp_path):
    port, ours = free_port(), secret_file(tmp_path / "ours", "a" * 32)
    with ThreadPoolExecutor() as pool:
        attaching = pool.submit(pk.Cluster.attach, 2, f"127.0.0.1:{port}", secret_file=ours, timeout=PATIENCE)
        with pytest.raises(pk.ParakitError, match="another secret"):
            call_when_listening(port, secret_file(tmp_path / "theirs", "b" * 32), handshake.Hello(0, 2))
        assert not attaching.done()
        call_when_listening(port, ours, handshake.Hello(0, 8)).socket.close()
        with pytest.raises(pk.ParakitError, match="torchrun started 8 ranks, but the notebook expects 2"):
            attaching.result()


def test_ranks_that_never_call_are_named_and_the_port_is_freed(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    for _ in range(2):
        with pytest.raises(pk.ParakitError, match=f"ranks 0–1 had not called {address}"):
            pk.Cluster.attach(2, address, secret_file=tmp_path / "secret", timeout=0.05)


def test_a_weak_secret_or_a_bad_address_is_refused(tmp_path):
    with pytest.raises(pk.ParakitError, match="under 16 bytes"):
        pk.Cluster.attach(2, secret_file=secret_file(tmp_path / "secret", "short"))
    (tmp_path / "secret").chmod(0o644)
    with pytest.raises(pk.ParakitError, match="chmod 600"):
        pk.Cluster.attach(2, secret_file=tmp_path / "secret")
    with pytest.raises(pk.ParakitError, match="a host and a port"):
        pk.Cluster.attach(2, "localhost")


def test_a_changed_or_repeated_message_is_refused():
    def receiver():
        return Codec(Keys(b"down", b"up"))

    sent = Codec(Keys(b"up", b"down")).encode(("hello", 1))
    bytewise = receiver()
    assert [each for byte in sent for each in bytewise.decode(bytes([byte]))] == [("hello", 1)]
    for data in (sent.replace(b"hello", b"jello"), sent + sent):
        with pytest.raises(ConnectionError, match="wrong signature"):
            receiver().decode(data)


@pytest.mark.slow
def test_the_rank_command_needs_torchrun():
    environment = {name: value for name, value in os.environ.items() if name != "RANK"}
    command = [sys.executable, "-m", "parakit.cluster", "127.0.0.1:1"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.returncode, "start this with torchrun" in ended.stderr) == (2, True)
