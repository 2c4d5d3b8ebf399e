"""The logic of remote storage, on an in-memory store. test_s3.py has the real thing."""

import itertools
import random
import secrets

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

import parakit as pk
from parakit.checkpoint.stores import remote
from tests.checkpoint.foreign.support import assert_same, noise

STATE = {"w": noise(300, 40), "t": noise(30, 20).T, "step": 3}


@pytest.fixture
def url(monkeypatch):
    for name, value in {"FIRST_PAUSE": 0, "REQUEST_BYTES": 5000, "PART_BYTES": 9000, "GAP_BYTES": 50}.items():
        monkeypatch.setattr(remote, name, value)
    yield (url := f"memory://{secrets.token_hex(4)}")
    MemoryFileSystem().rm(url, recursive=True)


def failing(monkeypatch, method, faults):
    """Makes a method of the store raise or return each of `faults` in turn; None lets a call through."""
    real, calls = getattr(MemoryFileSystem, method), []

    def call(self, *args, **options):
        calls.append(args)
        if isinstance(fault := next(faults, None), Exception):
            raise fault
        return real(self, *args, **options) if fault is None else fault

    monkeypatch.setattr(MemoryFileSystem, method, call)
    return calls


@pytest.mark.parametrize("format", ["parakit", "dcp", "torch"])
def test_round_trip(url, format):
    pk.save(f"{url}/in", STATE)
    pk.convert(f"{url}/in", f"{url}/out", format=format).verify()
    assert_same(pk.load(f"{url}/out"), STATE)


def test_store_with_folders_and_renames(url, tmp_path):
    pk.save(f"{url}/in", STATE)
    pk.convert(f"{url}/in", f"local://{tmp_path}/a/native")
    pk.convert(f"local://{tmp_path}/a/native", f"local://{tmp_path}/b/out.pt")
    assert_same(pk.load(tmp_path / "b/out.pt"), STATE)


def test_transient_failures_are_retried_without_touching_the_users_random_state(url, monkeypatch):
    class ReadTimeoutError(Exception):
        pass

    before = random.getstate()
    for method in ("pipe_file", "ls", "info"):
        failing(monkeypatch, method, iter([ConnectionResetError(), OSError(16, "slow down")]))
    pk.save(url, STATE)
    failing(monkeypatch, "cat_file", iter([ReadTimeoutError(), b"short", None, TimeoutError()]))
    assert_same(pk.load(url), STATE)
    assert random.getstate() == before


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(ConnectionResetError("reset"), remote.ATTEMPTS), (PermissionError("denied"), 1), (KeyError("odd"), 1)],
)
def test_lasting_failures_are_reported(url, monkeypatch, error, attempts):
    pk.save(url, STATE)
    calls = failing(monkeypatch, "cat_file", itertools.repeat(error))
    with pytest.raises(pk.CheckpointError, match=f"Cannot read {url}/parakit.json: .*{error.args[0]}"):
        pk.load(url)
    assert len(calls) == attempts


@given(st.lists(st.tuples(st.integers(0, 30_000), st.integers(0, 12_000)), max_size=30), st.booleans())
def test_any_ranges_are_read_right(spans, announced):
    data = random.Random(0).randbytes(42_000)
    MemoryFileSystem().pipe_file("/ranges/file", data)
    with (
        pytest.MonkeyPatch.context() as patch,
        remote.RemoteStorage("memory://ranges").open("file") as reader,
    ):
        patch.setattr(remote, "REQUEST_BYTES", 5000)
        reader.expect([(start, start + count) for start, count in spans[:: 1 if announced else -2]])
        assert [reader.read(start, count) for start, count in spans] == [data[a : a + n] for a, n in spans]
        with pytest.raises(EOFError):
            reader.read(41_999, 2)


def test_neighbours_are_joined_and_long_ranges_cut():
    size, gap = remote.REQUEST_BYTES, remote.GAP_BYTES
    assert list(remote.coalesce([(0, 10), (10 + gap, 20 + gap), (size, size + 5)])) == [
        (0, 20 + gap),
        (size, size + 5),
    ]
    assert list(remote.coalesce([(0, 2 * size + 1)])) == [
        (0, size),
        (size, 2 * size),
        (2 * size, 2 * size + 1),
    ]
