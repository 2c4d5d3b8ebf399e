"""Trains a sharded model beside an unsharded copy in float64, and compares everything."""

import contextlib
import traceback
import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import parakit as pk
from parakit.sharding.parallel.activations.gathers import GatherWarning
from parakit.sharding.parallel.activations.tensor import SplitTensor
from parakit.tensors.compat.fsdp import TAKES_ANY_RANK_ORDER
from tests.ranks import run_ranks

TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 6e-2}


def in_order(mesh, ranks):
    """The mesh on these ranks: in this order, on a torch that can do that."""
    return mesh.with_ranks(ranks if TAKES_ANY_RANK_ORDER else sorted(ranks))


def features(*shape):
    """Makes batches of this shape."""
    return lambda index, generator: torch.randn(*shape, generator=generator, dtype=torch.float64)


def ragged(*shapes):
    """Makes batches whose shape depends on who brings them."""
    return lambda index, generator: features(*shapes[index])(index, generator)


def tokens(index, generator):
    return torch.randint(23, (2 + index % 2, 5), generator=generator)


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def assert_near(found, expected, tolerance, what):
    scale = max(expected.abs().max().item() if expected.numel() else 0, 1e-3)
    assert_close(
        found.double(), expected.double(), rtol=0, atol=tolerance * scale, msg=lambda text: f"{what}: {text}"
    )


def assert_piece(found, whole, spec, tolerance, what, floor=1e-2):
    """Checks that this rank holds the box of `whole` that the spec gives it."""
    boxes = spec.boxes(dist.get_rank())
    # Of a 0-d tensor torch keeps a zero on the ranks outside its mesh.
    assert not whole.ndim or local(found).numel() == sum(box.numel for box in boxes), what
    for box in boxes:
        size = max(whole.detach().abs().max().item(), floor)
        assert local(found).shape == box.sizes, what
        error = (local(found).double() - whole.detach()[box.slices]).abs().max().item()
        assert error <= tolerance * size, f"{what} is off by {error:.3g} of {size:.3g}"


def loss_of(output):
    weights = torch.arange(output.shape[-1]).cos()
    return (output.double() / 4 - weights).square().add(1).log().sum() / output.shape[-1]


def sgd(model):
    return pk.ShardedOptimizer(model.named_parameters(), torch.optim.SGD, lr=0.02, momentum=0.9)


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


@contextlib.contextmanager
def no_fallback():
    """Fails if an operation gathers a split activation."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", GatherWarning)
        yield


class Wiretap(TorchDispatchMode):
    """Lists the collectives that carry floats, as (kind, name of the group, bytes of the larger buffer)."""

    KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")

    def __init__(self):
        super().__init__()
        self.calls = []

    def counts(self):
        return dict(Counter(kind for kind, _, _ in self.calls))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, SplitTensor | DTensor) for kind in types):
            return NotImplemented  # The operations on their local tensors come here next.
        result = func(*args, **(kwargs or {}))
        name = func.__name__.replace("_", "")
        kind = next((kind for kind in self.KINDS if kind.replace("_", "") in name), None)
        if kind is None or "c10d" not in func.namespace:
            return result
        if func.namespace == "c10d":
            boxed = next(a for a in args if isinstance(a, torch.ScriptObject))
            group, buffers = dist.ProcessGroup.unbox(boxed).group_name, []
            pk.apply_to_tensors(buffers.append, args[kind in ("reduce_scatter", "all_to_all")])
        else:
            group, buffers = args[-1], [args[0] if kind == "all_to_all" else result]
        if size := sum(buffer.nbytes for buffer in buffers if buffer.is_floating_point()):
            self.calls.append((kind, group, size))
        return result


class Twins:
    """A sharded model and its oracle. Each rank seeds its model differently, so shard must align them."""

    def __init__(
        self, build, plan, batch, *, dtype=torch.float64, optimizers=(sgd, plain_sgd), tolerance=None
    ):
        self.plan, self.batch, self.dtype, self.steps = plan, batch, dtype, 0
        self.tolerance = tolerance or TOLERANCES[dtype]
        torch.manual_seed(min(plan.mesh.ranks))
        self.oracle = build().to(dtype).double()
        torch.manual_seed(dist.get_rank())
        self.model = build().to(dtype)
        self.specs = plan.specs(self.model)
        assert pk.shard(self.model, plan) is self.model
        self.check_specs()
        self.optimizer, self.oracle_optimizer = optimizers[0](self.model), optimizers[1](self.oracle)

    def check_specs(self):
        found = pk.specs_of(self.model)
        assert list(found.items()) == list(self.specs.items())
        assert vars(found) == vars(self.specs)
        assert list(found) == list(self.oracle.state_dict())
        assert list(dict(self.model.named_parameters())) == list(dict(self.oracle.named_parameters()))

    def pairs(self):
        named = zip(self.model.named_parameters(), self.oracle.parameters(), strict=True)
        return [(name, param, whole) for (name, param), whole in named]

    def backward(self, call=lambda model, x: model(x)):
        """One forward and backward pass of each, comparing outputs and input gradients."""
        mesh, axes = self.plan.mesh, self.plan.batch_axes
        group = next(ranks for ranks in mesh.groups(axes) if dist.get_rank() in ranks)
        self.steps += 1
        generator = torch.Generator().manual_seed(self.steps)
        share = 1 / len(group) if self.plan.grad_reduce == "mean" else 1
        for index, rank in enumerate(group):
            x = self.batch(index, generator)
            x = x.to(self.dtype).double().requires_grad_() if x.is_floating_point() else x
            expected = call(self.oracle, x)
            (loss_of(expected) * share).backward()
            if rank == dist.get_rank():
                mine, mine_expected = x, expected
        x = mine.detach().to(self.dtype).requires_grad_() if mine.is_floating_point() else mine
        output = call(self.model, x)
        loss_of(output).backward()
        assert_near(output.detach(), mine_expected.detach(), self.tolerance, "output")
        if x.is_floating_point():
            assert_near(x.grad, mine.grad / share, self.tolerance, "input gradient")

    def check_gradients(self):
        # Some gradients, such as that of a key's bias, are zero but for rounding.
        floor = max(p.grad.abs().max().item() for p in self.oracle.parameters() if p.grad is not None) / 20
        for name, param, whole in self.pairs():
            assert (param.grad is None) == (whole.grad is None), name
            if whole.grad is not None:
                assert_piece(
                    param.grad, whole.grad, self.specs[name], self.tolerance, f"gradient of {name}", floor
                )

    def check_parameters(self):
        for name, param, whole in self.pairs():
            assert_piece(param, whole, self.specs[name], self.tolerance, name)

    def step(self):
        for model, optimizer in ((self.model, self.optimizer), (self.oracle, self.oracle_optimizer)):
            optimizer.step()
            model.zero_grad()

    def train(self, steps=5, **options):
        for _ in range(steps):
            self.backward(**options)
            self.check_gradients()
            self.step()
        self.check_parameters()
        self.check_specs()
        return self


def train(*args, **options):
    """Five steps, in which no operation may gather."""
    with no_fallback():
        return Twins(*args, **options).train()


def failures_of(world_size, cases, timeout=240):
    """Runs named cases in one launch of ranks. Returns each one's tracebacks, which are "" if it passed."""

    def run():
        failures = dict.fromkeys(cases, "")
        for name, case in cases.items():
            try:
                case()
            except BaseException:
                failures[name] = traceback.format_exc()
        return failures

    by_rank = run_ranks(world_size, run, timeout=timeout)
    return {name: next(filter(None, (failures[name] for failures in by_rank)), "") for name in cases}


def partly_swept(cases, is_swept):
    """Parameters for a test of each case, and a function that gives the cases to launch with one of them."""
    parameters = [pytest.param(name, marks=[pytest.mark.sweep] * is_swept(name)) for name in cases]
    return parameters, lambda name: tuple(other for other in cases if is_swept(other) == is_swept(name))


def each(cases):
    """Runs named cases in one launch of ranks, and names the one that fails."""
    for name, case in cases.items():
        try:
            case()
        except Exception as error:
            error.add_note(f"In the case {name!r}.")
            raise
