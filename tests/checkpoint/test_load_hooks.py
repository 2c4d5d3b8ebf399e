"""Whatever `load_state_dict` takes through a module's hooks, a load takes. It is also the oracle."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations

import parakit as pk
from tests.checkpoint.foreign.support import noise
from tests.checkpoint.helpers import assert_same, raises


class Fused(nn.Module):
    """An earlier version had the layers `q` and `k`, and a mask."""

    def __init__(self):
        super().__init__()
        self.qk, self.out, self.loads = nn.Linear(3, 6, bias=False), nn.Linear(6, 3), []
        self.register_load_state_dict_pre_hook(Fused.upgrade)

    def upgrade(self, state, prefix, *rest):
        self.loads.append(prefix)
        state.pop(f"{prefix}mask", None)
        if f"{prefix}q.weight" in state:
            state[f"{prefix}qk.weight"] = torch.cat([state.pop(f"{prefix}{n}.weight") for n in "qk"])


def unfused(prefix=""):
    shapes = {"q.weight": (3, 3), "k.weight": (3, 3), "mask": (2,), "out.weight": (3, 6), "out.bias": (3,)}
    return {prefix + name: noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def with_hook(module, hook):
    module.register_load_state_dict_pre_hook(lambda module, state, *rest: hook(state))
    return module


def fused_below_the_root():
    return nn.Sequential(Fused(), nn.Linear(1, 1, bias=False)), unfused("0.") | {"1.weight": noise(1, 1)}


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return parametrizations.weight_norm(nn.Linear(3, 2)), nn.utils.weight_norm(
            nn.Linear(3, 2)
        ).state_dict()


def batch_norm_without_its_count():
    return nn.BatchNorm1d(2), {name: noise(2) for name in ("weight", "bias", "running_mean", "running_var")}


def buffers_that_are_resized():
    used = PerChannelMinMaxObserver()
    used(noise(4, 3))
    return PerChannelMinMaxObserver(), used.state_dict()


def table_that_is_stretched():
    def stretch(state):
        state["weight"] = state["weight"].repeat(2, 1)

    return with_hook(nn.Embedding(4, 2), stretch), {"weight": noise(2, 2)}


def names_that_move_along():
    def move(state):
        state["b"], state["c"] = state.pop("a"), state["b"]

    module = nn.ParameterDict({"b": torch.zeros(2), "c": torch.zeros(2)})
    return with_hook(module, move), {"a": noise(2), "b": noise(2, seed=1)}


def hook_that_looks_at_values():
    def scale(state):
        state["weight"] = state["weight"] * state.pop("scale").item()

    return with_hook(nn.Embedding(2, 2), scale), {"weight": noise(2, 2), "scale": torch.tensor(3.0)}


def hook_that_goes_by_dtype():
    def dequantize(state):
        if state["weight"].dtype == torch.int8:
            state["weight"] = state["weight"].float() / 127

    return with_hook(nn.Embedding(2, 2), dequantize), {"weight": noise(2, 2, dtype=torch.int8)}


def number_that_became_a_tensor():
    def wrap(state):
        state["scale"] = torch.as_tensor(state["scale"])

    return with_hook(nn.ParameterDict({"scale": torch.tensor(1.0)}), wrap), {"scale": 0.5}


def missing_key_that_is_forgiven():
    module = nn.Linear(2, 2)
    module.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.remove("bias"))
    return module, {"weight": noise(2, 2)}


def overridden_method():
    class Stripping(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({key.removeprefix("net."): value for key, value in state.items()})

    return Stripping(2, 2), {"net.weight": noise(2, 2), "net.bias": noise(2)}


def tie_that_one_old_name_fills():
    def rename(state):
        state["0.weight"] = state["1.weight"] = state.pop("table")

    module = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    module[1].weight = module[0].weight
    return with_hook(module, rename), {"table": noise(3, 2)}


@pytest.mark.parametrize(
    "make",
    [
        fused_below_the_root,
        old_weight_norm,
        batch_norm_without_its_count,
        buffers_that_are_resized,
        table_that_is_stretched,
        names_that_move_along,
        hook_that_looks_at_values,
        hook_that_goes_by_dtype,
        number_that_became_a_tensor,
        missing_key_that_is_forgiven,
        overridden_method,
        tie_that_one_old_name_fills,
    ],
)
def test_a_load_gives_what_load_state_dict_gives(tmp_path, make):
    torch.manual_seed(0)
    expected, saved = make()
    pk.save(tmp_path, {"model": saved}, fsync=False)
    expected.load_state_dict(dict(saved))
    torch.manual_seed(0)
    assert_same(pk.load(tmp_path, {"model": make()[0]})["model"].state_dict(), expected.state_dict())


def test_a_hook_leaves_the_trace_of_one_load(tmp_path):
    pk.save(tmp_path, unfused(), fsync=False)
    module = Fused()
    weight = module.qk.weight
    assert pk.load(tmp_path, module).loads == [""]
    assert module.qk.weight is weight


def test_what_the_hooks_leave_unfit_is_listed_and_nothing_changes(tmp_path):
    saved = unfused()
    saved["spare"] = saved.pop("out.bias")
    pk.save(tmp_path, saved, fsync=False)
    module = Fused()
    before = copy.deepcopy(module.state_dict())
    with raises(r"2 problems.*\n  missing: 'out.bias'.*\n  unexpected: 'spare'(.|\n)*not changed"):
        pk.load(tmp_path, module)
    assert_same((module.state_dict(), module.loads), (before, []))

    expected = copy.deepcopy(module)
    expected.load_state_dict(saved, strict=False)
    with pytest.warns(UserWarning, match="2 problems"):
        assert_same(pk.load(tmp_path, module, strict=False).state_dict(), expected.state_dict())


@pytest.mark.parametrize("fault", [{"k.weight": noise(4, 3)}, {"k.weight": noise(3, 4)}, {"k.weight": 7}])
def test_a_load_that_the_hooks_refuse_changes_nothing(tmp_path, fault):
    pk.save(tmp_path, unfused() | fault, fsync=False)
    module = Fused()
    before = copy.deepcopy(module.state_dict())
    with raises("not changed"):
        pk.load(tmp_path, module)
    assert_same(module.state_dict(), before)


@pytest.mark.parametrize(
    "make", [fused_below_the_root, lambda: (nn.BatchNorm1d(2), nn.BatchNorm1d(2).state_dict())]
)
def test_a_loss_of_precision_still_needs_cast(tmp_path, make):
    expected, saved = make()
    expected.bfloat16().load_state_dict(saved)
    pk.save(tmp_path, saved, fsync=False)
    module = make()[0].bfloat16()
    before = copy.deepcopy(module.state_dict())
    with raises("cast=True"):
        pk.load(tmp_path, module)
    with pytest.warns(UserWarning, match="cast=True"):
        assert_same(pk.load(tmp_path, module, strict=False).state_dict(), before)
    assert_same(pk.load(tmp_path, module, cast=True).state_dict(), expected.state_dict())


def test_a_lenient_override_passes_over_nothing_in_silence(tmp_path):
    class ByDefault(nn.Linear):
        def load_state_dict(self, state, strict=False):
            return super().load_state_dict(state, strict)

    class Always(nn.Linear):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state, strict=False)

    pk.save(tmp_path, {"weight": noise(2, 2)}, fsync=False)
    with raises("missing: 'bias'"):
        pk.load(tmp_path, ByDefault(2, 2))
    with pytest.warns(UserWarning, match="lack 1 key, such as 'bias'"):
        assert_same(pk.load(tmp_path, Always(2, 2)).weight, noise(2, 2))


def test_hooks_work_inside_wrappers(tmp_path):
    expected, saved = fused_below_the_root()
    expected.load_state_dict(saved)
    pk.save(tmp_path, saved, fsync=False)
    module, _ = fused_below_the_root()
    module[0] = checkpoint_wrapper(module[0])
    pk.load(tmp_path, nn.DataParallel(module))
    assert_same(module.state_dict(), expected.state_dict())


def test_a_hook_gets_the_version_that_torch_save_kept(tmp_path):
    class Doubled(nn.Embedding):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    for saved, factor in (nn.Embedding(2, 2), 2), (Doubled(2, 2), 1):
        torch.save({"model": nn.Sequential(saved).state_dict()}, tmp_path / "state.pt")
        model = pk.load(tmp_path / "state.pt", {"model": nn.Sequential(Doubled(2, 2))})["model"]
        assert_same(model[0].weight, saved.weight * factor)


def test_hooks_fill_a_sharded_meta_model(tmp_path, run_ranks):
    expected, saved = fused_below_the_root()
    expected.load_state_dict(saved)
    pk.save(tmp_path, saved, fsync=False)

    def load():
        with torch.device("meta"):
            module = Fused()
        module.forward = lambda x: module.out(module.qk(x))
        pk.load(tmp_path, fully_shard(module), rename={"0.": "", "1.": None})
        return module(torch.ones(1, 3)).detach()

    for output in run_ranks(2, load):
        assert_same(output, expected[0].out(expected[0].qk(torch.ones(1, 3))))
