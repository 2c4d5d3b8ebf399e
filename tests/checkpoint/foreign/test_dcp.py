import argparse
import pickle
import subprocess
import sys

import pytest
import torch

import parakit as pk
from tests.checkpoint.foreign.support import (
    assert_same,
    awkward_tensors,
    count_reads,
    dcp_load,
    dcp_save,
    flip_bit_of,
    noise,
)
from tests.checkpoint.foreign.test_torch_save import Touch

pytestmark = pytest.mark.slow  # importing DCP takes seconds


def serialisation(name):
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    return {"serialization_format": SerializationFormat(name)}


def change_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("name", ["torch_save", "safetensors"])
@pytest.mark.parametrize("options", [{}, {"single_file_per_rank": False}, {"thread_count": 3}], ids=str)
def test_state_comes_back(tmp_path, name, options):
    state = {
        "model": awkward_tensors(),
        "list": [noise(2), {"a": 1}],
        "pair": (noise(3, 2).T, "x"),
        "step": 7,
    }
    dcp_save(state, tmp_path, **serialisation(name), **options)
    assert_same(pk.load(tmp_path), state)
    assert pk.open_checkpoint(tmp_path).verify().checksummed == (name == "torch_save")


def test_chunks_in_other_memory_orders(tmp_path):
    state = {"t": noise(30, 20).T, "image": noise(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)}
    dcp_save(state, tmp_path)
    assert_same(pk.load(tmp_path), state)


def test_integer_keys_of_a_scheduler(tmp_path):
    def scheduler(milestones):
        return torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD([noise(1)], lr=1.0), milestones)

    dcp_save({"scheduler": scheduler([25]).state_dict()}, tmp_path / "dcp")
    pk.convert(tmp_path / "dcp", tmp_path / "native")
    for folder in ("dcp", "native"):
        assert pk.load(tmp_path / folder, {"scheduler": scheduler([9])})["scheduler"].milestones == {25: 1}


def test_no_code_runs(tmp_path):
    marker = tmp_path / "ran"
    dcp_save({"w": noise(2), "args": argparse.Namespace(lr=0.1), "trap": Touch(marker)}, tmp_path / "dcp")
    change_metadata(tmp_path / "dcp", lambda metadata: setattr(metadata, "extra", Touch(marker)))
    with pytest.warns(UserWarning, match="runs no code"):
        state = pk.load(tmp_path / "dcp")
    assert state["args"] == {"__class__": "argparse.Namespace", "state": {"lr": 0.1}}
    with pytest.warns(UserWarning, match="converted to a plain dict"):
        assert pk.convert(tmp_path / "dcp", tmp_path / "native").values["args.state.lr"] == 0.1
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(Touch(marker)))
    with pytest.raises(pk.CheckpointError, match="not the Metadata of DCP"):
        pk.open_checkpoint(tmp_path / "dcp")
    assert not marker.exists()


def test_megatron_subclass_and_common_state(tmp_path):
    dcp_save({"w": noise(3, 2).T}, tmp_path)

    def stack_as_one_layer(metadata):
        entry, ((index, place),) = metadata.state_dict_metadata["w"], metadata.storage_data.items()
        entry.size = entry.chunks[0].sizes = torch.Size([1, 2, 3])
        entry.chunks[0].offsets = torch.Size([0, 0, 0])
        metadata.storage_data = {type(index)("w", [0, 0, 0]): place}

    change_metadata(tmp_path, stack_as_one_layer)
    data = pickle.dumps(pickle.loads((tmp_path / ".metadata").read_bytes()), 2)
    subclass = data.replace(
        b"torch.distributed.checkpoint.metadata\nMetadata", b"megatron.core\nMCoreMetadata"
    )
    assert subclass != data
    (tmp_path / ".metadata").write_bytes(subclass)
    torch.save({"iteration": 50, "rng": [noise(3)]}, tmp_path / "common.pt")
    assert_same(pk.load(tmp_path), {"w": noise(3, 2).T[None], "iteration": 50, "rng": [noise(3)]})


def test_flipped_bit_is_found_by_load_verify_and_convert(tmp_path):
    dcp_save({"ok": noise(5), "w": (w := noise(64, 2048, seed=1))}, tmp_path / "dcp")
    file = flip_bit_of(w, tmp_path / "dcp")
    assert not torch.equal(dcp_load({"w": torch.zeros_like(w)}, tmp_path / "dcp")["w"], w)
    columns = pk.Layout(pk.Mesh(tp=2), None, "tp")
    for attempt in (
        pk.load,
        lambda path: pk.open_checkpoint(path).verify(),
        lambda path: pk.convert(path, tmp_path / "out", layout=columns),
        lambda path: pk.convert(path, tmp_path / "out", layout=columns, format="dcp"),
    ):
        with pytest.raises(pk.CheckpointError, match=f"{file.name} is damaged: 'w' fails its CRC"):
            attempt(tmp_path / "dcp")
        assert not list(tmp_path.glob("out/*"))


def first_chunk(metadata):
    return metadata.state_dict_metadata["w"].chunks[0]


def first_place(metadata):
    return next(iter(metadata.storage_data.values()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(first_chunk(m), "sizes", torch.Size([3, 2])), "'w' do not add up.*gap"),
        (lambda m: m.state_dict_metadata["w"].chunks.clear(), "'w' do not add up.*gap"),
        (
            lambda m: m.state_dict_metadata["w"].chunks.append(
                type(first_chunk(m))(torch.Size([0, 0]), torch.Size([1, 2]))
            ),
            "overlap",
        ),
        (lambda m: m.storage_data.clear(), "no file for its chunk"),
        (
            lambda m: setattr(m.state_dict_metadata["w"].properties, "dtype", torch.float16),
            "metadata says float16",
        ),
        (lambda m: setattr(first_place(m), "relative_path", "../x"), "outside that folder"),
        (lambda m: setattr(first_place(m), "relative_path", "/x"), "outside that folder"),
        (lambda m: setattr(first_place(m), "relative_path", "gone"), "gone is missing. It holds 'w'"),
        (lambda m: setattr(first_place(m), "length", 9000), "truncated. It holds 'w'"),
        (lambda m: setattr(first_place(m), "transform_descriptors", ["stream.zstd/1"]), "stream.zstd"),
    ],
)
def test_metadata_that_does_not_fit_changes_nothing(tmp_path, change, message):
    dcp_save({"w": noise(4, 2)}, tmp_path)
    change_metadata(tmp_path, change)
    with pytest.raises(pk.CheckpointError, match=message):
        pk.load(tmp_path, state := {"w": torch.zeros(4, 2)})
    assert not state["w"].any()


def test_damaged_metadata_raises_only_checkpoint_errors(tmp_path):
    dcp_save({"model": {"w": noise(4, 2)}, "step": 1}, tmp_path)
    whole, refused = (tmp_path / ".metadata").read_bytes(), 0
    for at in range(len(whole)):
        (tmp_path / ".metadata").write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            checkpoint = pk.open_checkpoint(tmp_path)
            assert len(checkpoint.values) <= 2
            assert all(torch.equal(checkpoint.read(name), noise(4, 2)) for name in checkpoint.tensors)
        except pk.CheckpointError:
            refused += 1
    assert refused > len(whole) / 3


def test_a_rank_reads_only_its_bytes(tmp_path, monkeypatch):
    dcp_save({"w": (w := noise(256, 4096))}, tmp_path)
    reads = count_reads(monkeypatch)
    for box in pk.Box((64, 0), (64, 4096)), pk.Box((0, 1024), (256, 1024)):
        reads.clear()
        assert torch.equal(pk.open_checkpoint(tmp_path).read("w", box=box), w[box.slices])
        assert sum(reads) < w.nbytes / 4 + 8192


def training_state(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))
    return model, lambda: torch.optim.AdamW(model.parameters(), lr=0.01 * seed, betas=(0.8, 0.9 + seed / 100))


def train(model, optim, steps):
    for _ in range(steps):
        optim.zero_grad()
        model(noise(6, 5) / 100).square().mean().backward()
        optim.step()


def stock_sharded(seed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, make_optim = training_state(seed)
    fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    return model, make_optim()


def whole(model):
    return [parameter.full_tensor() for parameter in model.parameters()]


def save_with_dcp(root):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optim = stock_sharded(1)
    train(model, optim, 2)
    weights, moments = get_state_dict(model, optim)
    for name in ("torch_save", "safetensors"):
        dcp_save({"model": weights, "optim": moments, "step": 2}, root / name, **serialisation(name))
    dcp.save(
        weights, storage_writer=dcp.HuggingFaceStorageWriter(str(root / "shards"), save_distributed=True)
    )
    dcp.save(
        weights,
        storage_writer=dcp.HuggingFaceStorageWriter(
            str(root / "hub"), save_distributed=True, enable_consolidation=True
        ),
    )
    for name in ("torch_save", "safetensors"):
        own = {
            "position": (rank := torch.distributed.get_rank()),
            "own": noise(2, seed=rank),
            "same": noise(2),
        }
        writer = dcp.FileSystemWriter(root / f"alone-{name}", **serialisation(name))
        dcp.save({"model": weights, "step": 2, **own}, storage_writer=writer, use_collectives=False)
    return whole(model)


def resume_with_parakit_and_go_back(root):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    results = []
    for name in ("torch_save", "safetensors"):
        model, make_optim = training_state(2)
        pk.shard(model, pk.ShardingPlan(pk.Mesh(tp=2), {"0": pk.Colwise("tp"), "2": pk.Rowwise("tp")}))
        state = pk.load(root / name, {"model": model, "optim": make_optim(), "step": 0})
        assert state["step"] == 2
        pk.save(root / "native", state, overwrite=True, fsync=False)
        train(model, state["optim"], 1)
        results.append([p.full_tensor() if hasattr(p, "full_tensor") else p.data for p in model.parameters()])

    if torch.distributed.get_rank() == 0:
        pk.convert(root / "native", root / "exported", format="dcp", fsync=False)
    torch.distributed.barrier()
    model, optim = stock_sharded(3)
    weights, moments = get_state_dict(model, optim)
    assert dcp_load({"model": weights, "optim": moments, "step": 0}, root / "exported")["step"] == 2
    set_state_dict(model, optim, model_state_dict=weights, optim_state_dict=moments)
    train(model, optim, 1)
    return [*results, whole(model)]


def test_training_moves_from_dcp_to_another_mesh_and_back(run_ranks, tmp_path):
    saved = run_ranks(3, save_with_dcp, tmp_path)[0]
    model, make_optim = training_state(1)
    train(model, make_optim(), 3)
    for resumed in run_ranks(2, resume_with_parakit_and_go_back, tmp_path)[0]:
        torch.testing.assert_close(resumed, [parameter.data for parameter in model.parameters()])

    expected = dict(zip(model.state_dict(), saved, strict=True))
    assert_same(pk.load(tmp_path / "shards"), expected)
    assert_same(pk.load(tmp_path / "hub"), expected)
    assert pk.open_checkpoint(tmp_path / "shards").tensors["0.weight"].layout == pk.Layout(
        pk.Mesh(dim0=3), "dim0"
    )
    for folder in (tmp_path / "alone-torch_save", tmp_path / "alone-safetensors"):
        common = {"model": expected, "step": 2, "same": noise(2)}
        assert_same(pk.load(folder, rename={"own": None, "position": None}), common)
        assert [pk.open_checkpoint(folder).values[f"position.{rank}"] for rank in range(3)] == [0, 1, 2]
        with pytest.raises(pk.CheckpointError, match="had different values for 'own'"):
            pk.load(folder)
        (folder / "__2.metadata").unlink()
        with pytest.raises(pk.CheckpointError, match=r"__2\.metadata is missing"):
            pk.open_checkpoint(folder)
    first, second, _ = sorted((tmp_path / "shards").glob("*.safetensors"))
    with pytest.raises(pk.CheckpointError, match="one file of a sharded checkpoint"):
        pk.open_checkpoint(first)
    second.unlink()
    with pytest.raises(pk.CheckpointError, match=r"leave a gap.*A file is missing"):
        pk.open_checkpoint(tmp_path / "shards")


STOCK_TORCH = """
import sys, warnings, torch, torch.distributed.checkpoint as dcp
sys.modules["parakit"] = None
warnings.simplefilter("ignore")
expected = torch.load("expected.pt")
native, exported = dcp.HuggingFaceStorageReader("native"), dcp.FileSystemReader("dcp")
for reader, extra in [(native, {}), (exported, {"betas": None})]:
    state = {"model": {name: torch.zeros_like(tensor) for name, tensor in expected.items()}, **extra}
    dcp.load(state, storage_reader=reader)
    assert all(torch.equal(state["model"][name].double(), expected[name].double()) for name in expected)
print(state["betas"])
"""


def test_stock_torch_reads_native_and_exported_checkpoints_without_parakit(tmp_path):
    tensors = {name: tensor for name, tensor in awkward_tensors().items() if tensor.numel()}
    torch.save(tensors, tmp_path / "expected.pt")
    pk.save(tmp_path / "one", {"model": tensors, "betas": (0.9, 0.95)})
    pk.convert(tmp_path / "one", tmp_path / "native", layout=pk.Layout(pk.Mesh(dp=3, tp=2), "dp", "tp"))
    pk.convert(tmp_path / "native", tmp_path / "dcp", format="dcp")
    result = subprocess.run([sys.executable, "-c", STOCK_TORCH], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "(0.9, 0.95)\n", result.stderr
