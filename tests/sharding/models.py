"""Small models, written as people write them."""

import torch
import torch.nn.functional as F
from torch import nn

import parakit as pk


class MLP(nn.Module):
    def __init__(self, inputs=17, hidden=13, outputs=29):
        super().__init__()
        self.up, self.down = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Attention(nn.Module):
    """Grouped-query attention that fixes its numbers of heads when it is built."""

    def __init__(self, width=16, n_heads=4, n_kv_heads=2, *, fused=False, norm=False, dropout=0.0):
        super().__init__()
        self.n_heads, self.n_kv_heads, self.head_dim = n_heads, n_kv_heads, width // n_heads
        self.fused, self.dropout = fused, dropout
        narrow = n_kv_heads * self.head_dim
        if fused:
            self.qkv = nn.Linear(width, width + 2 * narrow)
        else:
            self.q, self.k, self.v = (
                nn.Linear(width, width),
                nn.Linear(width, narrow),
                nn.Linear(width, narrow),
            )
        self.norm = nn.LayerNorm(self.head_dim) if norm else nn.Identity()
        self.out = nn.Linear(width, width)

    def forward(self, x):
        counts = (self.n_heads, self.n_kv_heads, self.n_kv_heads)
        if self.fused:
            parts = self.qkv(x).split([count * self.head_dim for count in counts], dim=-1)
        else:
            parts = self.q(x), self.k(x), self.v(x)
        q, k, v = (
            p.unflatten(-1, (n, self.head_dim)).transpose(1, 2) for p, n in zip(parts, counts, strict=True)
        )
        dropout = self.dropout * self.training
        y = F.scaled_dot_product_attention(
            self.norm(q), k, v, dropout_p=dropout, is_causal=True, enable_gqa=True
        )
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width=16, hidden=19, **attention):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attn, self.mlp = Attention(width, **attention), MLP(width, hidden, width)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.gain * self.mlp(x)


class Decoder(nn.Module):
    """Its head is tied to its embedding, and each block has a 0-d parameter."""

    def __init__(self, vocabulary=23, width=16, layers=2, **block):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Block(width, **block) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def megatron(*, fused=False):
    """The styles that split a Decoder's attention and MLPs."""
    columns = ("qkv", "up") if fused else ("q", "k", "v", "up")
    return {
        **{f"*.{name}": pk.Colwise("tp") for name in columns},
        **{f"*.{name}": pk.Rowwise("tp") for name in ("out", "down")},
    }


class Cached(nn.Module):
    """Attention as Llama writes it: rotary positions, repeated keys, a cache, and products by hand."""

    def __init__(self, width=16, head_dim=4, groups=2):
        super().__init__()
        self.head_dim, self.groups = head_dim, groups
        self.q, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.k, self.v = nn.Linear(width, width // groups), nn.Linear(width, width // groups)

    def rotate(self, x, start):
        angles = torch.arange(start, start + x.shape[2])[:, None] * torch.linspace(1, 2, self.head_dim)
        half = self.head_dim // 2
        return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()

    def repeat(self, x):
        batch, heads, length, width = x.shape
        return (
            x[:, :, None].expand(batch, heads, self.groups, length, width).reshape(batch, -1, length, width)
        )

    def forward(self, x, cache=None):
        cache = {} if cache is None else cache
        start = cache["k"].shape[2] if cache else 0
        q, k, v = (
            f(x).view(*x.shape[:2], -1, self.head_dim).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        cache["k"] = torch.cat([cache.get("k", x.new_empty(0)), self.rotate(k, start)], -2)
        cache["v"] = torch.cat([cache.get("v", x.new_empty(0)), v], -2)
        scores = self.rotate(q, start) @ self.repeat(cache["k"]).transpose(2, 3)
        mask = torch.full(scores.shape[2:], -torch.inf).triu(start + 1)
        heads = (scores + mask).softmax(-1) @ self.repeat(cache["v"])
        return self.out(heads.transpose(1, 2).contiguous().reshape(*x.shape[:2], -1))
