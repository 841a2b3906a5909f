"""The output head: the fused loss where it is exact, and whole logits for whatever needs them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import PreTrainedConfig

from foundry_ext.models.configs import stack_configs
from foundry_ext.models.description import Batch
from foundry_ext.ops.loss.fused import HeadLoss, VocabShard, head_loss
from foundry_ext.ops.loss.terms import IGNORE_INDEX, ChoosePartition
from foundry_ext.ops.observers import observers


class TokenShare:
    """The tokens of each row that this rank's head scores: all, unless context parallelism replaces this."""

    def hidden_states(self, compute: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        return compute(batch)

    def targets(self, targets: Tensor) -> Tensor:
        return targets

    def add_up(self, sums: HeadLoss) -> HeadLoss:
        """The sums over whole rows."""
        return sums

    def joiner(self, batch: Batch) -> Callable[[Tensor], Tensor] | None:
        """What makes whole rows of this share's hidden states, unless they are whole."""
        return None


def softcap_of(config: PreTrainedConfig) -> float | None:
    """The cap that Gemma 2 and its kin put on their logits."""
    return vars(stack_configs(config).get("decoder", config)).get("final_logit_softcapping")


def fused_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    z_loss: float,
    softcap: float | None,
    partition: ChoosePartition,
) -> HeadLoss:
    shard = None
    if isinstance(weight, DTensor):
        mesh = weight.device_mesh
        rows_per_rank = -(-len(weight) // mesh.size())
        shard = VocabShard(mesh.get_group(), mesh.get_local_rank() * rows_per_rank)
        weight, bias = weight.to_local(), bias.to_local() if isinstance(bias, DTensor) else bias
    return head_loss(
        hidden,
        weight,
        targets,
        z_loss=z_loss,
        softcap=softcap,
        bias=bias,
        shard=shard,
        choose_partition=partition,
    )


def whole_logits(head: nn.Linear, softcap: float | None, hidden: Tensor) -> Tensor:
    weight, bias = (t.full_tensor() if isinstance(t, DTensor) else t for t in (head.weight, head.bias))
    logits = functional.linear(hidden.to(weight.dtype), weight, bias)
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def loss_from_logits(logits: Tensor, targets: Tensor, z_loss: float) -> HeadLoss:
    """The same sums as the fused loss gives, for a head that it can't stand in for."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    counted = targets != IGNORE_INDEX
    normaliser = logits.logsumexp(-1)
    for observer in observers:
        observer.see_head(normaliser, counted)
    cross_entropy = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    z_term = z_loss * torch.where(counted, normaliser.square(), 0).sum()
    correct = (logits.argmax(-1) == targets).sum().to(logits.dtype)
    return HeadLoss(cross_entropy + z_term, cross_entropy, z_term, correct, counted.sum().to(logits.dtype))


def means(sums: HeadLoss) -> dict[str, Tensor]:
    count = sums.count.clamp(min=1)  # a batch without labels has a loss of zero, not NaN
    return {
        "loss": sums.total / count,
        "cross_entropy": sums.cross_entropy / count,
        "z_loss": sums.z_loss / count,
        "correct": sums.correct,
        "count": sums.count,
    }
