"""Makes Hugging Face's Trainer refuse a sharded model, without importing it."""

from __future__ import annotations

from torch import nn

from parakit.errors import ShardingError

# Trainer's constructor asks every model the first, which transformers' own models answer from the second.
# Nothing else reads them.
_QUESTIONS = ("is_distributed_loading_by_transformers", "_is_distributed_loading_by_transformers")


class _Refusal:
    def __bool__(self) -> bool:
        raise ShardingError(
            "Hugging Face's Trainer cannot train a model that pk.shard has sharded: it would wrap it in DDP, "
            "give ranks that share a layer different batches, and save one rank's shards as the model. Write "
            "the loop with pk.Sampler, pk.forward_backward and pk.CheckpointManager. Or give Trainer the "
            "plain model, with its own fsdp= option; pk.load and pk.convert open what it saves."
        )


def refuse_trainer(model: nn.Module) -> None:
    vars(model).update(dict.fromkeys(_QUESTIONS, _Refusal()))
