"""Small models with lists of blocks, and a comparison of their pipelines with one process in float64."""

import copy
import random
from collections import namedtuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import parakit as pk
from tests.sharding.oracle import assert_piece

WIDTH, WORDS = 8, 23
TENSOR_PARALLEL = {"*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")}


class Block(nn.Module):
    """Each has a setting of its own, and mixes positions under a padding mask."""

    def __init__(self, index=0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        self.scale = 1 / (index + 1)

    def forward(self, x, mask=None):
        seen = x if mask is None else x * mask.unsqueeze(-1)
        return x + self.scale * self.down(F.gelu(self.up(self.norm(x + seen.mean(1, keepdim=True)))))


class Language(nn.Module):
    """Its head is defined before its blocks, and its embedding is scaled outside any layer."""

    def __init__(self, layers=4, tied=False, block=Block):
        super().__init__()
        self.head, self.norm = nn.Linear(WIDTH, WORDS, bias=False), nn.LayerNorm(WIDTH)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(block(index) for index in range(layers))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, mask=None):
        x = self.embed(ids) * WIDTH**0.5
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def token_loss(logits, batch):
    labels = batch["labels"].flatten()
    return F.cross_entropy(logits.flatten(0, 1), labels, reduction="sum"), (labels != -100).sum()


def text(step, rows=8, length=5):
    """Rows with different amounts of padding."""
    generator = torch.Generator().manual_seed(step)
    ids, labels = torch.randint(WORDS, (2, rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1), generator=generator)
    return {"ids": ids, "mask": mask, "labels": labels.masked_fill(~mask, -100)}


def plain_loss(model, batch, loss_fn=token_loss):
    total, count = loss_fn(model(batch["ids"], batch["mask"]), batch)
    return total / count


def pair(build, plan):
    """A plain model and a sharded copy, whose boxes are those that the plan foretold."""
    torch.manual_seed(0)
    plain = build().double()
    torch.manual_seed(dist.get_rank() * (min(plan.mesh.ranks) == 0))
    model = build().double()
    specs = plan.specs(model)
    pk.shard(model, plan)
    assert list(pk.specs_of(model).items()) == list(specs.items())
    return plain, model


def assert_same(model, plain, what, tolerance=1e-9):
    """`what` picks a parameter's values or its gradient."""
    for (name, param), whole in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (what(param) is None) == (what(whole) is None), name
        if what(whole) is not None:
            assert_piece(what(param), what(whole), pk.spec_of(param), tolerance, name)


def gradient(param):
    return param.grad


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def train(
    build, plan, *, steps=2, batch=text, loss_fn=token_loss, optimizer=adamw, tolerance=1e-9, **options
):
    """Steps with clipping, in which losses, gradients, norms and parameters equal those of one process."""
    plain, model = pair(build, plan)
    optimizers = optimizer(model), optimizer(plain)
    for step in range(steps):
        rows = batch(step)
        random.seed(step)
        expected = plain_loss(plain, copy.deepcopy(rows), loss_fn)
        expected.backward()
        random.seed(step)
        loss = pk.forward_backward(model, plan.share(rows), loss_fn, **options)
        torch.testing.assert_close(loss.double(), expected.detach(), rtol=tolerance, atol=0)
        assert_same(model, plain, gradient, tolerance)
        norm = pk.clip_grad_norm_(model.parameters(), 0.5)
        torch.testing.assert_close(
            norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.5), rtol=tolerance, atol=0
        )
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same(model, plain, torch.detach, tolerance)
    return plain, model, optimizers


# Models that hand more than one tensor from block to block.


class Residual(Language):
    """The sum is taken outside the blocks, in place, and the embedding comes back at the end."""

    def forward(self, ids, mask=None):
        first = self.embed(ids)
        x = first.clone()
        for block in self.blocks:
            x += 0.5 * block(x.tanh(), mask)
        return self.head(self.norm(x + first))


class Skips(Language):
    """As in a U-Net, each later block also takes the output of an early one."""

    def forward(self, ids, mask=None):
        x, kept = self.embed(ids), []
        for index, block in enumerate(self.blocks):
            x = block(x if index < 2 else x + kept.pop(), mask)
            kept += [x] if index < 2 else []
        return self.head(self.norm(x))


Carried = namedtuple("Carried", "hidden side depth")


class TupleBlock(Block):
    def forward(self, carried, mask):
        hidden = super().forward(carried.hidden, mask) * (1 + carried.depth / 10)
        return Carried(
            hidden, hidden.sin() if carried.side is None else carried.side * 0.9, carried.depth + 1
        )


class Tuples(Language):
    def __init__(self):
        super().__init__(block=TupleBlock)

    def forward(self, ids, mask=None):
        carried = Carried(self.embed(ids), None, 0)
        for block in self.blocks:
            carried = block(carried, mask)
        return self.head(self.norm(carried.hidden + carried.side * carried.depth))


class Cache:
    def __init__(self):
        self.keys, self.count = {}, 0


class SharingBlock(Block):
    def forward(self, x, mask, cache):
        cache.keys[cache.count] = x.cos()
        cache.count += 1
        return super().forward(x + cache.keys[0] * cache.count, mask)


class SharedState(Language):
    """Every block reads what the first has put into an object."""

    def __init__(self):
        super().__init__(block=SharingBlock)

    def forward(self, ids, mask=None):
        x, cache = self.embed(ids), Cache()
        for block in self.blocks:
            x = block(x, mask, cache)
        return self.head(self.norm(x))


class KeepingBlock(Block):
    extra = 0.0

    def forward(self, x, mask=None):
        self.extra = (x := super().forward(x, mask)).square().mean(-1, keepdim=True)
        return x


class InAttributes(Language):
    """As many mixtures of experts keep their auxiliary losses."""

    def __init__(self):
        super().__init__(block=KeepingBlock)

    def forward(self, ids, mask=None):
        return super().forward(ids, mask) * (1 + 0.1 * sum(block.extra for block in self.blocks))


COLLECTED = []


class GlobalBlock(Block):
    def forward(self, x, mask=None):
        COLLECTED.append((x := super().forward(x, mask)).sin().mean(-1, keepdim=True))
        return x


class InAGlobal(Language):
    def __init__(self):
        super().__init__(block=GlobalBlock)
        COLLECTED.clear()

    def forward(self, ids, mask=None):
        logits = super().forward(ids, mask) * (1 + sum(COLLECTED))
        COLLECTED.clear()
        return logits


class InHooks(Language):
    def __init__(self):
        super().__init__()
        found = self.found = []
        for block in self.blocks:
            block.norm.register_forward_hook(lambda _, __, output: found.append(output[..., :1]))

    def forward(self, ids, mask=None):
        self.found.clear()
        return super().forward(ids, mask) * (1 + 0.1 * sum(self.found))


class WritesABuffer(Language):
    """A tensor that every stage makes for itself is filled through a view."""

    def forward(self, ids, mask=None):
        x = self.embed(ids)
        notes = torch.zeros(len(self.blocks), *ids.shape, 1, dtype=x.dtype)
        for index, block in enumerate(self.blocks):
            x = block(x, mask)
            notes[index].add_(x[..., :1])
        return self.head(self.norm(x + notes.sum(0)))


class ReadsValues(Language):
    def forward(self, ids, mask=None):
        x, positive = self.embed(ids), 0
        for block in self.blocks:
            x = block(x, mask)
            positive += x.abs().max().item() > 0
        return self.head(self.norm(x)) * positive


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class CustomFunction(Language):
    def forward(self, ids, mask=None):
        x = self.embed(ids)
        for block in self.blocks:
            x = Halved.apply(block(x, mask))
        return self.head(self.norm(x))


class Checkpointed(Language):
    is_reentrant = False

    def forward(self, ids, mask=None):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, mask, use_reentrant=self.is_reentrant)
        return self.head(self.norm(x))


class OwnParameters(Language):
    """One parameter before the blocks, one among them, and the embedding's weight as the head."""

    def __init__(self):
        super().__init__()
        self.gain, self.start = nn.Parameter(torch.rand(WIDTH)), nn.Parameter(torch.randn(WIDTH))
        del self.head

    def forward(self, ids, mask=None):
        x = self.embed(ids) + self.start
        for block in self.blocks:
            x = block(x, mask) * self.gain
        return F.linear(self.norm(x), self.embed.weight)


class TwoLists(Language):
    def __init__(self):
        super().__init__()
        self.before = nn.ModuleList(Block() for _ in self.blocks)

    def forward(self, ids, mask=None):
        x = self.embed(ids)
        for block, before in zip(self.blocks, self.before, strict=True):
            x = block(before(x, mask), mask)
        return self.head(self.norm(x))


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        layer = {"d_model": WIDTH, "nhead": 2, "dim_feedforward": 12, "dropout": 0.0, "batch_first": True}
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(**layer), 2)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(**layer), 2, nn.LayerNorm(WIDTH), False
        )

    def forward(self, ids, mask=None):
        memory = self.encoder(self.embed(ids), src_key_padding_mask=~mask)
        return self.head(self.decoder(self.embed(ids.flip(1)), memory, memory_key_padding_mask=~mask))


class DrawsInPython(Language):
    def forward(self, ids, mask=None):
        scale = random.random()
        return super().forward(ids, mask * scale) * scale
