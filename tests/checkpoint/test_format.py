"""What docs/format.md promises."""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import xxhash
from safetensors import safe_open

import parakit as pk
from parakit.checkpoint.formats.native.manifest import Manifest, encode_manifest
from tests.checkpoint import version_1
from tests.checkpoint.helpers import assert_same, data_files
from tests.checkpoint.version_1 import FOLDER, numbered


def test_version_1_opens_for_ever():
    checkpoint = pk.open_checkpoint(FOLDER)
    assert checkpoint.verify().stray_files == ()
    assert checkpoint.tensors["model.0.weight"].layout == pk.Layout(pk.Mesh(dp=2, tp=2), ("tp", "dp"))
    assert not checkpoint.tensors["irregular"].layout.is_regular
    assert len(checkpoint.chunks("divided")) > 4
    whole = pk.load(FOLDER)
    expected = version_1.PLAIN | version_1.tensors() | {"three_ranks": numbered(2), "irregular": numbered(1)}
    assert_same({key: whole[key] for key in expected}, expected)
    assert_same(whole["own"].by_rank, {r: {"position": 10 * r, "seed": torch.tensor([r])} for r in range(4)})

    training = version_1.make_training(torch.zeros_like)
    training["optim"] = torch.optim.Adam(training["model"].parameters())
    pk.load(FOLDER, training)
    for key, value in version_1.make_training().items():
        assert_same(training[key].state_dict(), value.state_dict())


def test_data_files_are_plain_safetensors_with_the_documented_sums(tmp_path):
    state = {"small": torch.ones(3, dtype=torch.uint8), "large": torch.randn(300_000)}
    pk.save(tmp_path, state, fsync=False)
    (path,) = data_files(tmp_path)
    with safe_open(path, "pt") as file:
        assert_same({name: file.get_tensor(name) for name in file.offset_keys()}, state)
        sums = base64.b64decode(file.metadata()["parakit_xxh3"])
    large = state["large"].numpy().tobytes()
    blocks = [large[start : start + 16384] for start in range(0, len(large), 16384)] + [b"\1\1\1"]
    assert sums == b"".join(map(xxhash.xxh3_64_digest, blocks))
    data = path.read_bytes()
    (entry,) = json.loads((tmp_path / "parakit.json").read_text())["content"]["files"]
    assert entry["xxh3"] == xxhash.xxh3_64_hexdigest(data[: 8 + int.from_bytes(data[:8], "little")])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.slow
def test_stock_torch_reads_the_tensors():
    import torch.distributed.checkpoint as dcp

    expected = version_1.tensors() | {"model.0.weight": numbered(7, 2)}
    del expected["as_bytes"]
    state = pk.apply_to_tensors(torch.ones_like, expected)
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(FOLDER)))
    assert_same(state, expected)


def test_the_manifest_grows_with_tensors_plus_ranks():
    def size(tensors, ranks):
        mesh = pk.Mesh(replica=ranks // 8, shard=8)
        specs = {
            f"w{index}": pk.TensorSpec((4096, 4096), "float32", pk.Layout(mesh, "shard"))
            for index in range(tensors)
        }
        plan = pk.plan_save(specs)
        return len(encode_manifest(Manifest("", ranks, plan.tensors, plan.divisions, [], {})))

    assert size(300, 4096) < size(300, 8) + size(1, 4096) + 300 * 10


@pytest.mark.slow
def test_listing_and_verifying_import_no_torch():
    code = (
        "import sys, parakit as pk; c = pk.open_checkpoint(sys.argv[1]); repr((c, c.verify())); "
        "from parakit.cli import main; assert main(['inspect', c.path]) == 0; "
        "pk.plan_load(c, pk.Layout(pk.Mesh(dp=3), 'dp')); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, FOLDER], check=True, timeout=120)


def test_threads_can_read_one_checkpoint_together():
    checkpoint, expected = pk.open_checkpoint(FOLDER), version_1.tensors()["divided"]
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(found, expected) for found in pool.map(checkpoint.read, ["divided"] * 60))
