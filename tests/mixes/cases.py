"""What must hold on every mix of parallelism. Each case runs on all ranks, beside one plain process."""

import copy
import itertools
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import parakit as pk
from parakit.tensors.groups import default_device
from tests.mixes.model import VOCABULARY, Block, Decoder, text
from tests.sharding.oracle import assert_near, assert_piece

# From the outermost axis to the innermost. "sp" is the tensor axis with its sequence split too.
KINDS = ("pp", "rep", "dp", "ep", "cp", "tp", "sp")
MAX_NORM = 0.5


def mixes(count):
    return ["+".join(kinds) for kinds in itertools.combinations(KINDS, count) if not {"tp", "sp"} <= {*kinds}]


def plan_for(model, mix, **options):
    kinds = mix.split("+")
    mesh = pk.Mesh(**{kind.replace("sp", "tp"): 2 for kind in kinds})
    return pk.auto_plan(model, mesh, sequence="tp" if "sp" in kinds else None, **options)


def seeded(build=Decoder, dtype=torch.float64):
    torch.manual_seed(0)
    return build().to(default_device(), dtype)


def batch_at(step):
    return {name: tensor.to(default_device()) for name, tensor in text(step).items()}


class Run:
    """A sharded model, and a plain one that takes the same steps on the whole batch."""

    def __init__(self, mix, **options):
        self.plain, self.steps = seeded(), 0
        self.model = copy.deepcopy(self.plain)
        self.plan = plan_for(self.model, mix, **options)
        self.specs = self.plan.specs(self.model)
        pk.shard(self.model, self.plan)
        self.optimizer, self.plain_optimizer = (
            torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-4) for each in (self.model, self.plain)
        )

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def plain_step(self):
        self.plain_optimizer.zero_grad()
        loss = self.plain(**batch_at(self.steps))["loss"]
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.plain.parameters(), MAX_NORM)
        assert norm > MAX_NORM, "clipping has no effect"
        self.plain_optimizer.step()
        self.steps += 1
        return loss.detach(), norm

    def backward(self):
        self.optimizer.zero_grad()
        return pk.forward_backward(self.model, self.plan.share(batch_at(self.steps)))

    def train(self, steps):
        for _ in range(steps):
            loss = self.backward()
            norm = pk.clip_grad_norm_(self.model.parameters(), MAX_NORM)
            self.optimizer.step()
            for found, expected, what in zip((loss, norm), self.plain_step(), ("loss", "norm"), strict=True):
                assert_near(found.cpu(), expected.cpu(), 1e-9, what)
        assert list(dict(self.model.named_parameters())) == list(dict(self.plain.named_parameters()))
        for (name, param), whole in zip(self.model.named_parameters(), self.plain.parameters(), strict=True):
            assert_piece(param, whole, self.specs[name], 1e-9, name)
        return self


def trains(mix, **options):
    run = Run(mix, **options).train(5)
    assert dict(pk.specs_of(run.model)) == dict(run.specs)


def recomputes(mix):
    trains(mix, recompute={Block})


def accumulates(mix):
    trains(mix, **({"pipeline": pk.Pipeline("pp", microbatches=3)} if "pp" in mix else {"microbatches": 2}))


def evaluates(mix):
    run = Run(mix)
    with torch.no_grad():
        assert_near(run.backward().cpu(), run.plain(**batch_at(0))["loss"].cpu(), 1e-9, "loss")
    assert all(param.grad is None for param in run.model.parameters())
    run.train(1)


def passes_the_check(mix, dtype=torch.float64, **options):
    model = seeded(dtype=dtype)
    report = pk.check(model, plan_for(model, mix, **options), batch_at(0))
    assert report.ok, report


def computes_in_bfloat16(mix):
    passes_the_check(mix, torch.float32, param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def saves(mix, folder):
    pk.save(Path(folder, mix), Run(mix).train(2).state, fsync=False, overwrite=True)


def resumes(mix, folder, saved_on):
    run = Run(mix)
    run.plain_step(), run.plain_step()
    pk.load(Path(folder, saved_on), run.state)
    run.train(1)


def fails_in_a_step(mix, place):
    """The last rank holds the last block in every mix."""
    run = Run.latest = Run(mix).train(1)
    run.model.blocks[-1].fails_in = place if dist.get_rank() == dist.get_world_size() - 1 else None
    try:
        run.backward()
    finally:
        run.model.blocks[-1].fails_in = None


def goes_on():
    Run.latest.train(2)


def mixtral():
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, num_local_experts=4, initializer_range=0.2, **sizes
    )
    return transformers.MixtralForCausalLM(config)


def fine_tunes(mix, folder):
    """From a folder of transformers, through one step, to a folder that is compared with its own."""
    source, expected, exported = (Path(folder, name) for name in ("source", "expected", "exported"))
    plain, batch = seeded(mixtral, torch.float32), batch_at(0)
    batch["attention_mask"] = (batch["labels"] != -100).long()
    # transformers would leave the writing to its first rank, and the others would not wait.
    plain.save_pretrained(source)
    dist.barrier()

    with warnings.catch_warnings(action="ignore"):
        model = pk.from_pretrained(source, lambda meta: plan_for(meta, mix), dtype=torch.float32).train()
    loss = pk.forward_backward(model, plan_for(plain, mix).share(batch))
    plain_loss = plain(**batch).loss
    plain_loss.backward()
    assert_near(loss.cpu(), plain_loss.detach().cpu(), 1e-5, "loss")
    for each in (model, plain):
        torch.optim.SGD(each.parameters(), lr=1.0).step()

    plain.save_pretrained(expected)
    pk.save_pretrained(exported, model, fsync=False)
    found, wanted = (load_file(path / "model.safetensors") for path in (exported, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
