"""A small mixture of experts in plain torch, which every kind of parallelism has something to split."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.sharding.models import MLP

VOCABULARY, WIDTH, HEADS, KV_HEADS, EXPERTS, LONGEST = 23, 16, 4, 2, 4, 12


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, WIDTH)
        self.k, self.v = (nn.Linear(WIDTH, WIDTH * KV_HEADS // HEADS, bias=False) for _ in range(2))
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = (
            layer(x).view(rows, length, -1, WIDTH // HEADS).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).reshape(rows, length, WIDTH))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts = EXPERTS
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 6) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, 6, WIDTH) / 4)

    def forward(self, x, index, weights):
        y = torch.zeros_like(x)
        for expert in range(self.num_experts):
            row, choice = torch.where(index == expert)
            result = (x[row] @ self.up[expert]).tanh() @ self.down[expert]
            y = y.index_add(0, row, result * weights[row, choice, None])
        return y


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), Experts()
        self.shared_expert = MLP(WIDTH, 10, WIDTH)

    def forward(self, x):
        tokens = x.reshape(-1, WIDTH)
        weights, index = self.router(tokens).softmax(-1).topk(2)
        return self.experts(tokens, index, weights).view_as(x) + self.shared_expert(x)


class Block(nn.Module):
    fails_in = None

    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mixture_norm, self.mixture = nn.LayerNorm(WIDTH), Mixture()

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        if self.fails_in == "forward":
            _fail()
        elif self.fails_in == "backward":
            x.register_hook(_fail)
        return x + self.mixture(self.mixture_norm(x))


def _fail(*_):
    raise RuntimeError("injected")


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        x = self.embedding(input_ids) + self.positions(
            torch.arange(input_ids.shape[1], device=input_ids.device)
        )
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))[:, :-1]
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())}


def text(step):
    """Neither its rows nor its length divide, both change with the step, and rows have unequal counts."""
    generator = torch.Generator().manual_seed(step)
    rows, length = 9 + step % 2 * 2, 7 + step % 3
    ids = torch.randint(VOCABULARY, (rows, length), generator=generator)
    is_labelled = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
    return {"input_ids": ids, "labels": ids.masked_fill(~is_labelled, -100)}
