"""A small language model, right ways to shard it with stock torch, and wrong ones."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, HEAD, WORDS = 32, 8, 50


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.dropout = dropout

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout * self.training)
        return self.o(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.between, self.down = nn.Linear(WIDTH, 64), between, nn.Linear(64, WIDTH)

    def forward(self, x):
        return self.down(self.between(self.up(x)))


class Block(nn.Module):
    def __init__(self, between, dropout):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(WIDTH), Attention(dropout)
        self.norm2, self.mlp, self.drop = nn.LayerNorm(WIDTH), MLP(between), nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.drop(self.mlp(self.norm2(x)))


class Model(nn.Module):
    """`between` replaces the activation function of the middle block."""

    def __init__(self, between=None, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(act or nn.GELU(), dropout) for act in (None, between, None))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, ids, labels):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batch(seed=0, padded=False):
    ids, labels = torch.randint(WORDS, (2, 4, 12), generator=torch.Generator().manual_seed(seed))
    if padded:
        labels[:2, 3:] = -100
    return {"ids": ids, "labels": labels}


def loss_fn(logits, rows):
    losses = F.cross_entropy(logits.float().flatten(0, 1), rows["labels"].flatten(), reduction="sum")
    return losses, (rows["labels"] != -100).sum()


def own_rows(rows):
    return {name: tensor.chunk(dist.get_world_size())[dist.get_rank()] for name, tensor in rows.items()}


def world(model):
    return init_device_mesh(model.embed.weight.device.type, (dist.get_world_size(),))


# Right ways.


def tensor_parallel(model, **more):
    columns = {name: ColwiseParallel() for name in ("attn.q", "attn.k", "attn.v", "mlp.up")}
    for block in model.blocks:
        parallelize_module(block, world(model), {**columns, "attn.o": RowwiseParallel()})
        parallelize_module(block, world(model), {"mlp.down": RowwiseParallel()})
    if more:
        parallelize_module(model, world(model), more)


def fsdp(model, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=world(model), **options)


def fsdp_in_bfloat16(model):
    fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


class Sum(torch.autograd.Function):
    """Sums over the ranks in the forward pass, the backward pass, both or neither."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.sums = backward
        return summed(x) if forward else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return summed(grad) if ctx.sums else grad, None, None


def summed(x):
    x = x.contiguous().clone()
    dist.all_reduce(x)
    return x


def megatron(model, enter=(False, True), leave=(True, False), order=1, bias_once=True):
    """Cuts the middle MLP into plain tensors, with its own collectives."""
    mlp, size, rank = model.blocks[1].mlp, dist.get_world_size(), dist.get_rank()
    for layer, name, dim in ((mlp.up, "weight", 0), (mlp.up, "bias", 0), (mlp.down, "weight", 1)):
        pieces = getattr(layer, name).detach().chunk(size, dim)[:: order if layer is mlp.down else 1]
        setattr(layer, name, nn.Parameter(pieces[rank].clone()))
    mlp.down.forward = lambda h: F.linear(h, mlp.down.weight, None if bias_once else mlp.down.bias)

    def forward(x):
        y = Sum.apply(mlp.down(mlp.between(mlp.up(Sum.apply(x, *enter)))), *leave)
        return y + mlp.down.bias if bias_once else y

    mlp.forward = forward


# What goes wrong on a share.


class StraightThrough(nn.Module):
    def forward(self, h):
        soft = h.softmax(-1)
        return h.detach() + (soft - soft.detach())


class ClippedGradient(nn.Module):
    def forward(self, h):
        h = F.gelu(h)
        h.register_hook(lambda grad: grad / grad.norm().clamp(min=1e-6) * 0.01)
        return h


class HeadScale(nn.Module):
    """A parameter that all shares use, as a norm on each head is."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(HEAD))

    def forward(self, h):
        return (h.unflatten(-1, (-1, HEAD)) * self.weight).flatten(-2)


class RowNorm(nn.BatchNorm1d):
    def forward(self, h):
        return super().forward(h.transpose(1, 2)).transpose(1, 2)


def untied(model):
    tensor_parallel(model, head=ColwiseParallel(output_layouts=Replicate()))


def unreduced_block(model):
    """Data parallelism that forgets one block."""
    for name, param in model.named_parameters():
        if not name.startswith("blocks.1."):
            param.register_hook(lambda grad: summed(grad) / dist.get_world_size())


def one_percent(model):
    tensor_parallel(model)
    model.blocks[1].norm1.weight.register_hook(lambda grad: grad * 1.01)


def wrong_on_one_rank(model):
    fsdp(model)
    if dist.get_rank() == 1:
        model.blocks[2].norm1.eps = 1e-2
