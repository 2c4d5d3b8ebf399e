"""Searches to draw."""

import dataclasses
import random
from functools import cache

import torch
from torch import nn

import parakit as pk

WIDTH = 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def mlp():
    with torch.device("meta"):
        return nn.Sequential(*(Block() for _ in range(4)))


def mean(output, _batch):
    return output.mean()


@cache
def search(memory=60_000_000):
    """On 4 ranks, of which some plans fit in the default memory and some do not."""
    hardware = pk.Hardware.preset("h100", memory=memory, reserved=0, headroom=0.1, float32_flops=1e12)
    return pk.search_plans(
        mlp(),
        torch.zeros(8192, WIDTH, device="meta"),
        ranks=4,
        hardware=hardware,
        loss_fn=mean,
        progress=False,
    )


def crowded(count):
    """The search, with made-up bounds after its own plans."""
    found, noise = search(), random.Random(0)

    def bound(number):
        peak = int(found.hardware.usable_memory * noise.lognormvariate(0, 1))
        fits, first = peak <= found.hardware.usable_memory, found.candidates[0]
        return dataclasses.replace(
            first,
            label=f"variant {number}",
            verdict="slower" if fits else "too large",
            reason="<img src=x onerror=alert(1)> lost.",
            peak_bytes=peak,
            step_seconds=first.step_seconds * (1 + noise.expovariate(1)),
            exact=False,
            fits=fits,
        )

    more = map(bound, range(len(found.candidates), count))
    return dataclasses.replace(found, candidates=(*found.candidates, *more))
