"""A Mixtral's training step under a parakit plan, beside the same expert parallelism written by hand; and
the bytes of experts that a rank holds.

python -m benchmarks.experts [stacked] [2d] [listed] [bytes] [--steps N] [--width N]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import MixtralConfig, MixtralForCausalLM

import parakit as pk
from benchmarks.side_by_side import parse_cases, print_head, print_row, time_in_turns
from tests.ranks import run_ranks

MESHES = {"stacked": {"ep": 2}, "2d": {"dp": 2, "ep": 2}, "listed": {"ep": 2}}
VOCABULARY, ROWS_A_STEP, LENGTH, EXPERTS = 2048, 8, 256, 8
BYTES_TARGET = 0.5


def mixtral(width: int) -> MixtralForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    options = {"num_local_experts": EXPERTS, "experts_implementation": "grouped_mm", "use_cache": False}
    return MixtralForCausalLM(MixtralConfig(vocab_size=VOCABULARY, **sizes, **heads, **options))


class Expert(nn.Module):
    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.gate_up, self.down = nn.Parameter(gate_up.clone()), nn.Parameter(down.clone())

    def forward(self, x: Tensor, multiply: Callable[[Tensor, Tensor], Tensor] = torch.mm) -> Tensor:
        gate, up = multiply(x, self.gate_up.mT).chunk(2, -1)
        return multiply(F.silu(gate) * up, self.down.mT)


class Listed(nn.Module):
    """The loop over a list of experts that most models outside transformers have."""

    def __init__(self, stacked: nn.Module) -> None:
        super().__init__()
        self.experts = nn.ModuleList(map(Expert, stacked.gate_up_proj, stacked.down_proj))

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            row, choice = torch.where(index == number)
            y.index_add_(0, row, expert(x[row]) * weights[row, choice, None])
        return y


class ByHand(nn.Module):
    """This rank's experts, between two all-to-alls."""

    def __init__(self, stacked: nn.Module, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group
        self.own = Expert(*(p.chunk(group.size())[group.rank()] for p in stacked.parameters()))

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        order = index.flatten().argsort(stable=True)
        leaving = index.flatten().bincount(minlength=EXPERTS).view(self.group.size(), -1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self.group)
        sent, received = leaving.sum(1).tolist(), arriving.sum(1).tolist()
        tokens = order // index.shape[1]
        rows = all_to_all_single_autograd(x.index_select(0, tokens), received, sent, self.group)

        ids = torch.arange(arriving.shape[1]).repeat(len(arriving)).repeat_interleave(arriving.flatten())
        by_expert, ends = ids.argsort(stable=True), arriving.sum(0).cumsum(0, dtype=torch.int32)
        y = self.own(rows.index_select(0, by_expert), partial(F.grouped_mm, offs=ends))
        y = all_to_all_single_autograd(y.index_select(0, by_expert.argsort()), sent, received, self.group)
        return torch.zeros_like(x).index_add_(0, tokens, y * weights.flatten()[order, None])


def by_hand(model: MixtralForCausalLM, case: str) -> list[nn.Parameter]:
    """Returns the parameters whose gradients are sums over the expert ranks, and must become means."""
    axes = MESHES[case]
    mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    everyone = init_device_mesh("cpu", (mesh.size(),))
    experts: list[nn.Parameter] = []
    for layer in model.model.layers:
        layer.mlp.experts = ByHand(layer.mlp.experts, mesh.get_group("ep"))
        if "dp" in axes:
            fully_shard(layer.mlp.experts, mesh=mesh["dp"])
        experts += layer.mlp.experts.parameters()
        fully_shard(layer, mesh=everyone, ignored_params=set(experts))
    fully_shard(model, mesh=everyone, ignored_params=set(experts))
    return experts


def by_plan(model: MixtralForCausalLM, case: str) -> list[nn.Parameter]:
    for layer in model.model.layers if case == "listed" else ():
        layer.mlp.experts = Listed(layer.mlp.experts)
    pk.shard(model, pk.auto_plan(model, pk.Mesh(MESHES[case])))
    return []


def trainer(apply: Callable[..., list[nn.Parameter]], case: str, width: int) -> Callable[[], float]:
    """A function that takes one step and returns its loss."""
    model = mixtral(width)
    batch = torch.randint(VOCABULARY, (ROWS_A_STEP, LENGTH)).chunk(dist.get_world_size())[dist.get_rank()]
    summed = apply(model, case)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> float:
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        for param in summed:
            param.grad.div_(MESHES[case]["ep"])
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def time_steps(case: str, steps: int, width: int) -> list[list[float]]:
    return time_in_turns([trainer(apply, case, width) for apply in (by_hand, by_plan)], steps)


def report_steps(cases: list[str], steps: int, width: int) -> None:
    print_head("A Mixtral step")
    for case in cases:
        mesh = pk.Mesh(MESHES[case])
        seconds = run_ranks(mesh.size, time_steps, case, steps, width, timeout=900)[0]
        print_row(f"{mesh}, {'a ModuleList' if case == 'listed' else 'stacked'}", *seconds)


def expert_bytes(case: str, width: int) -> list[int]:
    """The storage of the experts' weights, gradients and AdamW moments: in one process, and on this rank."""
    found = []
    for is_sharded in (False, True):
        model, batch = mixtral(width), torch.randint(VOCABULARY, (2, LENGTH))
        if is_sharded:
            by_plan(model, case)
        optimizer = torch.optim.AdamW(model.parameters())
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        tensors = [
            tensor.to_local() if is_sharded else tensor
            for name, param in model.named_parameters()
            if ".experts." in name and param.grad is not None
            for tensor in (param, param.grad, *(optimizer.state[param][k] for k in ("exp_avg", "exp_avg_sq")))
        ]
        found.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors))
    return found


def report_bytes(width: int) -> None:
    print("\n| Experts with gradients and AdamW | One process | The fullest rank | Ratio | Target | |")
    print("|---|---|---|---|---|---|")
    for case in ("stacked", "listed"):
        whole, most = max(run_ranks(2, expert_bytes, case, width, timeout=300))
        print(
            f"| Mesh(ep=2), {'a ModuleList' if case == 'listed' else case} | {whole / 2**20:.0f} MiB | "
            f"{most / 2**20:.0f} MiB | {most / whole:.3f}× | ≤ {BYTES_TARGET}× | "
            f"{'met' if most <= BYTES_TARGET * whole else 'missed'} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512, help="the model's hidden size")
    arguments = parse_cases(parser, [*MESHES, "bytes"])
    if meshes := [case for case in arguments.cases if case in MESHES]:
        report_steps(meshes, arguments.steps, arguments.width)
    if "bytes" in arguments.cases:
        report_bytes(arguments.width)


if __name__ == "__main__":
    main()
