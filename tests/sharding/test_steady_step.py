"""What a step must not do on a GPU: break a compiled block's graph, or make the host wait for its device."""

import traceback
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import parakit as pk
from parakit.tensors.transfer import HostCopy
from tests.sharding.models import MLP, Block, Decoder, megatron
from tests.sharding.oracle import Twins, failures_of, features, local, tokens

LINE, TP = pk.Mesh(dp=2), pk.Mesh(tp=2)
FSDP = pk.ShardingPlan(LINE, fully_shard="dp", units={Block})
PAIR = pk.ShardingPlan(TP, {"up": pk.Colwise("tp"), "down": pk.Rowwise("tp")})
PLANS = {
    "FSDP": FSDP,
    "copies": pk.ShardingPlan(LINE, replicate="dp"),
    "tensor parallelism": pk.ShardingPlan(TP, megatron()),
    "pk.replicate": pk.ShardingPlan(LINE, batch="dp"),
}


class Waits(TorchDispatchMode):
    """Takes some tensors, and all that come of them, for a GPU's. Lists where the host would read one."""

    READS = ("item", "tolist", "numpy", "cpu")
    OPERATIONS = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "is_nonzero")

    def __init__(self, tensors):
        super().__init__()
        self.places, self._storages = [], {}
        self._mark(map(local, tensors))

    def _mark(self, tensors):
        self._storages.update({t.untyped_storage()._cdata: t.untyped_storage() for t in tensors})

    def _is_on_device(self, tensor):
        return tensor.untyped_storage()._cdata in self._storages

    def _note(self):
        self.places.append("".join(traceback.format_stack(limit=12)))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind is not nn.Parameter for kind in types):
            return NotImplemented  # The operations on their local tensors come here next.
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) in (torch.Tensor, nn.Parameter)]
        if any(map(self._is_on_device, tensors)) and not kwargs.get("non_blocking"):
            if func.overloadpacket.__name__ in self.OPERATIONS:
                self._note()
            self._mark(leaf for leaf in tree_leaves(result) if type(leaf) is torch.Tensor)
        return result

    def __enter__(self):
        def watched(read):
            def method(tensor, *args, **kwargs):
                if isinstance(tensor, DTensor) or self._is_on_device(tensor):
                    self._note()
                return read(tensor, *args, **kwargs)

            return method

        reads = {name: watched(getattr(torch.Tensor, name)) for name in self.READS}
        self._patch = mock.patch.multiple(torch.Tensor, **reads)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)


def no_wait(name):
    torch.manual_seed(0)
    plan, batch = PLANS[name], torch.randint(23, (4, 5))
    model = pk.replicate(Decoder()) if name == "pk.replicate" else pk.shard(Decoder(), plan)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step():
        loss = pk.forward_backward(model, plan.share(batch), lambda y, _: y.square().mean(), microbatches=2)
        pk.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step()
    with Waits([batch, *model.parameters()]) as waits:
        loss = step()
        assert not waits.places, waits.places[0]
        float(loss)
    assert len(waits.places) == 1


def inputs_that_are_slow_to_reach_the_host():
    model, same = pk.shard(MLP(), PAIR), torch.ones(2, 17)
    with mock.patch.object(HostCopy, "has_arrived", return_value=dist.get_rank() == 0):
        with pytest.raises(pk.ShardingError, match=r"differ in values\."):
            model(same * dist.get_rank())
        model(same)
        model(same * dist.get_rank())
        model(same)
    with pytest.raises(pk.ShardingError, match="differ in values, as of 2 calls ago"):
        model(same)
    model(same)


def compiled_blocks(plan, backend):
    torch._dynamo.reset()
    twins, counter = (
        Twins(Decoder, plan, lambda _, generator: tokens(0, generator)),
        CompileCounterWithBackend(backend),
    )
    for block in twins.model.layers:
        block.compile(fullgraph=True, backend=counter)
    twins.train(2)
    assert counter.frame_count == 1


def a_first_call_under_inference_mode(plan):
    twins = Twins(Decoder, plan, tokens)
    with torch.inference_mode():
        twins.model(torch.ones(1, 3, dtype=torch.long))
    twins.train(2)


def another_default_device(plan):
    twins, batch = Twins(Decoder, plan, tokens), torch.ones(1, 3, dtype=torch.long)
    expected = twins.oracle(batch)
    torch.set_default_device("meta")
    try:
        found = twins.model(batch)
    finally:
        torch.set_default_device(None)
    torch.testing.assert_close(found, expected)


def a_gradient_penalty_under_fsdp_is_refused():
    twins = Twins(lambda: nn.Sequential(Block(), Block()), FSDP, features(2, 3, 16))
    x = torch.ones(2, 3, 16, dtype=torch.float64, requires_grad=True)
    with pytest.raises(pk.ShardingError, match=r"create_graph=True cannot.*Use replicate="):
        torch.autograd.grad(twins.model(x).sum(), x, create_graph=True)
    twins.train(1)


CASES = {
    **{f"no wait, {name}": partial(no_wait, name) for name in PLANS},
    "slow inputs": inputs_that_are_slow_to_reach_the_host,
    "one graph under FSDP": partial(compiled_blocks, FSDP, "aot_eager"),
    "one graph for copies": partial(compiled_blocks, PLANS["copies"], "eager"),
    **{
        f"inference_mode, {name}": partial(a_first_call_under_inference_mode, PLANS[name])
        for name in list(PLANS)[:3]
    },
    **{f"default device, {name}": partial(another_default_device, PLANS[name]) for name in list(PLANS)[:3]},
    "create_graph": a_gradient_penalty_under_fsdp_is_refused,
}


@pytest.fixture(scope="module")
def failures(run_ranks):
    return failures_of(2, CASES)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(failures, case):
    assert not failures[case], failures[case]
