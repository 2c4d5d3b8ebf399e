"""An object store through the real S3 client: round trips in series, bytes read, parts and the commit."""

import threading

import pytest
import torch
import torch.distributed as dist

import parakit as pk
from parakit.checkpoint.agreement import peers, relay
from parakit.checkpoint.io import fetching
from tests.checkpoint import distant, s3_double
from tests.checkpoint.foreign.support import assert_same, noise
from tests.checkpoint.helpers import bytes_read, data_files, flip, raises
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

LARGE = {"w": noise(3000, 1600), "b": noise(7)}  # Four parts.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_double.running() as store:
        store.folder = tmp_path_factory.mktemp("distant")
        distant.fill_store(store, store.folder)
        yield store


@pytest.fixture
def store(server):
    yield server
    server.on_request, server.refusal_of_conditions = lambda *request: None, None


@pytest.mark.parametrize("name", distant.cases(pk))
def test_round_trips_in_series(store, name):
    work, most = distant.cases(pk)[name]
    assert 3 <= store.round_trips(work) <= most


@pytest.mark.parametrize(
    ("layout", "room"), [(None, 2 << 20), (pk.Layout(pk.Mesh(a=2, b=3), None, "b"), 1 << 20)]
)
def test_reading_ahead_converts_rightly_and_reads_about_once(store, tmp_path, monkeypatch, layout, room):
    monkeypatch.setattr("parakit.checkpoint.formats.read_ahead.UNDER_WAY_BYTES", room)
    store.sent.clear()
    out = tmp_path / ("native" if layout else "one.pt")
    pk.convert("s3://bucket/from8", out, layout=layout, fsync=False)
    assert_same(pk.load(out), distant.small_model())
    assert layout or sum(store.sent) < 1.05 * 100 * 65536


def test_the_parts_of_a_file_are_under_way_together(store):
    together = threading.Barrier(4)
    store.on_request = lambda method, key, query: "partNumber" in query and together.wait(60) and None
    pk.save("s3://bucket/large", LARGE)
    assert not together.broken
    assert_same(pk.load("s3://bucket/large"), LARGE)


def test_a_refused_part_fails_the_save_and_aborts_the_upload(store):
    store.on_request = lambda method, key, query: 403 if query.get("partNumber") == "3" else None
    with raises("Cannot write s3://bucket/refused/rank00000(.|\n)*Nothing was saved"):
        pk.save("s3://bucket/refused", LARGE)
    assert (store.names_under("refused"), store.uploads) == ([], {})


def test_of_two_saves_to_a_new_url_the_second_loses_and_spares_the_first(store, tmp_path):
    pk.save(tmp_path, {"w": torch.ones(2)})

    def slip_in(method, key, query):
        if (method, key) == ("PUT", "race/parakit.json"):
            store.put_folder(tmp_path, "race")

    store.on_request = slip_in
    with raises("Another job saved"):
        pk.save("s3://bucket/race", {"w": torch.zeros(2)})
    assert store.names_under("race") == sorted(path.name for path in tmp_path.iterdir())
    assert pk.load("s3://bucket/race")["w"].tolist() == [1, 1]


def test_a_commit_whose_answer_was_lost_is_not_taken_for_another_jobs(store, monkeypatch):
    answer = store.answer
    monkeypatch.setattr(store, "answer", lambda *call: (call[0] == "PUT" and answer(*call), answer(*call))[1])
    pk.save("s3://bucket/lost", {"w": torch.ones(2)})
    assert pk.load("s3://bucket/lost")["w"].tolist() == [1, 1]


@pytest.mark.parametrize("refusal", [(501, "NotImplemented"), (400, "InvalidArgument")])
def test_a_store_without_conditional_writes_takes_a_save(store, refusal):
    store.refusal_of_conditions = refusal
    pk.save(f"s3://bucket/plain{refusal[0]}", {"step": 1})
    assert pk.load(f"s3://bucket/plain{refusal[0]}") == {"step": 1}


def replace_in_mid_load(store, prefix, successor):
    """Once data is asked for, the objects under `prefix` make way for those of a folder, or for nothing."""
    reads = []

    def swap(method, key, query):
        reads.extend([key] * (method == "GET" and key.startswith(f"{prefix}/rank")))
        if len(reads) == 2:  # The first is for the header.
            reads.append(None)
            for name in store.names_under(prefix):
                del store.objects[f"{prefix}/{name}"]
            if successor:
                store.put_folder(*successor)

    store.on_request = swap


def test_a_load_that_is_overtaken_in_mid_read_gets_the_new_checkpoint(store, tmp_path):
    pk.save("s3://bucket/overtaken", {"w": torch.ones(9), "step": 1})
    pk.save(tmp_path, {"w": torch.full((9,), 2.0), "step": 2})
    replace_in_mid_load(store, "overtaken", (tmp_path, "overtaken"))
    state = pk.load("s3://bucket/overtaken", {"w": torch.zeros(9), "step": 0})
    assert (state["w"].tolist(), state["step"]) == ([2] * 9, 2)


def test_a_manager_whose_step_is_pruned_in_mid_read_gets_the_next(store, tmp_path):
    manager, state = pk.CheckpointManager("s3://bucket/live"), {"w": torch.zeros(9)}
    manager.save(1, {"w": torch.ones(9)})
    pk.save(tmp_path, {"w": torch.full((9,), 2.0)})
    replace_in_mid_load(store, "live/step-00000001", (tmp_path, "live/step-00000002"))
    assert (manager.load(state), state["w"].tolist()) == (2, [2] * 9)


def test_a_second_attempt_may_not_leave_values_of_the_first(store, tmp_path):
    pk.save("s3://bucket/shrunk", {"a": torch.ones(9), "b": torch.ones(9)})
    pk.save(tmp_path, {"a": torch.ones(9)})
    replace_in_mid_load(store, "shrunk", (tmp_path, "shrunk"))
    with raises("'b' is not in the checkpoint(.|\n)*partly overwritten"):
        pk.load("s3://bucket/shrunk", {"a": torch.zeros(9), "b": torch.zeros(9)}, strict=False)


MESH = pk.Mesh(rep=2, dp=2)
LAYOUTS = {
    "replicas": pk.Layout(MESH),
    "hsdp": pk.Layout(MESH, "dp"),
    "columns": pk.Layout(MESH, None, ("rep", "dp")),
    "rows": pk.Layout(MESH, ("rep", "dp")),
}
WHOLE = distant.small_model(20) | {"large": noise(1501, 1000), "odd": noise(5, 7).to(torch.bfloat16)}
SHARED = [("s3://bucket/shared", name, None) for name in LAYOUTS] + [
    ("s3://bucket/shared", "replicas", False),
    ("s3://bucket/hub", "columns", None),
]


def load_as(path, name, **options):
    """Whether this rank got its boxes of the whole tensors."""
    state = {key: pk.distribute(whole * 0, LAYOUTS[name], source=None) for key, whole in WHOLE.items()}
    pk.load(path, state, **options)
    boxes = {key: LAYOUTS[name].boxes(whole.shape, dist.get_rank()) for key, whole in WHOLE.items()}
    return all(
        torch.equal(state[key].to_local(), WHOLE[key][box.slices]) for key in WHOLE for box in boxes[key]
    )


def load_on_ranks(port, folder):
    patch, found = pytest.MonkeyPatch(), {}
    s3_double.point_at(port, patch)
    # Many rounds, and a tree of two levels.
    patch.setattr(fetching, "STRIPE_BYTES", 1 << 20)
    patch.setattr(relay, "ROUND_BYTES", 2 << 20)
    patch.setattr(relay, "FAN_OUT", 2)
    for url, name, share_reads in SHARED:
        found[url, name, share_reads] = load_as(url, name, share_reads=share_reads)
        s3_double.mark()
    for name in ("flipped", "missing"):
        with pytest.raises(pk.CheckpointError) as error:
            load_as(folder / name, "replicas", share_reads=True)
        found[name] = str(error.value)
    own = pk.load(f"s3://bucket/own{dist.get_rank() % 2}", {"w": torch.zeros(999)})
    found["own"] = own["w"].unique().tolist()
    for hosts in (1, 4):
        patch.setattr(peers, "host_id", lambda hosts=hosts: dist.get_rank() % hosts)
        before = bytes_read()
        found["hosts", hosts] = load_as(folder / "shared", "replicas"), bytes_read() - before
    return found


@pytest.fixture(scope="module")
def shared(server):
    """The results of 4 ranks, and the bytes that the store sent in each case of SHARED."""
    folder = server.folder
    pk.save(folder / "state", WHOLE, fsync=False)
    for name in ("shared", "flipped", "missing"):
        pk.convert(folder / "state", folder / name, layout=pk.Layout(pk.Mesh(dp=3), "dp"), fsync=False)
    flip(data_files(folder / "flipped")[1], -1000)
    data_files(folder / "missing")[2].unlink()
    server.put_folder(folder / "shared", "shared")
    pk.convert(folder / "state", "s3://bucket/hub/model.safetensors")
    for value in (0, 1):
        pk.save(folder / "own", {"w": torch.full((999,), float(value))}, overwrite=True, fsync=False)
        pk.convert(folder / "own", f"s3://bucket/own{value}/model.safetensors")
    server.sent.clear()
    results = run_ranks(4, load_on_ranks, server.server_port, folder)
    size = sum(path.stat().st_size for path in (folder / "shared").iterdir())
    return results, {case: sent / size for case, sent in zip(SHARED, server.sent_by_mark, strict=True)}, size


@pytest.mark.parametrize("case", SHARED, ids=str)
def test_ranks_read_a_url_once_between_them_unless_told_not_to(shared, case):
    results, times_read, _ = shared
    assert all(found[case] for found in results)
    assert times_read[case] > 3.9 if case[2] is False else 0.95 < times_read[case] <= 1.1


@pytest.mark.parametrize(("hosts", "least", "most"), [(1, 3.9, 4.2), (4, 0.95, 1.1)])
def test_a_folder_is_read_once_only_across_hosts(shared, hosts, least, most):
    results, _, size = shared
    are_right, counts = zip(*(found["hosts", hosts] for found in results), strict=True)
    assert all(are_right)
    assert least < sum(counts) / size <= most


@pytest.mark.parametrize(
    ("name", "words"),
    [("flipped", ["rank00001", "fails its checksum"]), ("missing", ["rank00002", "missing", "not changed"])],
)
def test_bytes_that_are_passed_on_are_still_checked(shared, name, words):
    assert all(word in found[name] for found in shared[0] for word in words)


def test_ranks_that_load_different_files_share_nothing(shared):
    assert [found["own"] for found in shared[0]] == [[0], [1], [0], [1]]


def test_a_thousand_replicas_each_get_every_part_from_few_senders():
    wants = [[("file", number), [(number << 22, (number + 1) << 22)]] for number in range(12)]
    rounds = {rank: relay.schedule([(wants, list(range(1000)))], rank) for rank in range(1000)}
    routes = {(rank, r.key): r for rank, own in rounds.items() for _, routes in own for r in routes}
    assert len(routes) == 12_000
    assert sum(route.parent is None for route in routes.values()) == 12
    for (rank, key), route in routes.items():
        assert len(route.children) <= relay.FAN_OUT
        if route.parent is not None:
            parent = routes[route.parent, key]
            assert (parent.depth + 1, dict(parent.children)[rank]) == (route.depth, route.ranges)
