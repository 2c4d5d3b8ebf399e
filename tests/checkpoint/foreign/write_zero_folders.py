"""Has DeepSpeed write `zero_folders/`, each with the whole tensors that DeepSpeed itself gathers.

With deepspeed installed: DS_ACCELERATOR=cpu python -m tests.checkpoint.foreign.write_zero_folders
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import run_ranks

FOLDERS = Path(__file__).with_name("zero_folders")
WORLD_SIZE = 3
CONFIGS = {
    "stage1": {"zero_optimization": {"stage": 1}},
    "stage2-bfloat16": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}},
    "stage3": {
        "zero_optimization": {"stage": 3, "sub_group_size": 8, "stage3_param_persistence_threshold": 0}
    },
}


def make_model(seed=0):
    """Sizes that the ranks do not divide, a tie, a frozen weight and buffers."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(7, 5), nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 7)
    )
    model[4].weight = model[0].weight
    model[3].weight.requires_grad_(False)
    return model


def make_optimizer(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1]},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=0.05)


def write():
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(WORLD_SIZE))
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    for name, config in CONFIGS.items():
        model = make_model().bfloat16() if "bf16" in config else make_model()
        config = {"train_micro_batch_size_per_gpu": 7, **config}
        config["zero_optimization"] |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer(model), config=config)
        for _ in range(2):
            engine.backward(engine(torch.arange(7)).float().square().mean())
            engine.step()
        engine.save_checkpoint(FOLDERS, tag=name, client_state={"epoch": 4}, save_latest=False)
        if name != "stage3":  # It links the state for its getters before the second group has any.
            engine.optimizer._hp_optimizer_states_linked = False
            engine.optimizer._lazy_init_hp_params_optimizer_state()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            whole = {f"model.{key}": value.clone() for key, value in model.state_dict().items()}
        for key, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.requires_grad:
                whole[f"model.{key}"] = safe_get_full_fp32_param(parameter).clone()
        for key, parameter in model.named_parameters():
            for moment in ("exp_avg", "exp_avg_sq") * parameter.requires_grad:
                gathered = safe_get_full_optimizer_state(parameter, moment)
                whole[f"optimizer.state.{key}.{moment}"] = gathered.clone()
        if rank == "0":
            torch.save(whole, FOLDERS / f"{name}-whole.pt")


if __name__ == "__main__":
    run_ranks(WORLD_SIZE, write, timeout=230)
    for script in FOLDERS.glob("*.py"):  # DeepSpeed copies its own scripts beside every save.
        script.unlink()
