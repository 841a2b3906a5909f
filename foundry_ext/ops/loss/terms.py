"""The types and per-token formulas that the tiled and the static loss share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

IGNORE_INDEX = -100

Sums = tuple[Tensor, Tensor, Tensor]
"""Over the counted tokens: cross-entropy, squared log-sum-exp, and correct predictions."""
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of the hidden states, the weight and the bias; None where not needed."""


def target_tokens(batch: Mapping[str, Any], is_causal: bool) -> Tensor:
    """The token that each position should predict, or `IGNORE_INDEX`."""
    labels = batch["labels"]
    if not is_causal:
        return labels
    following = labels[:, 1:]
    if (documents := batch.get("sequence_id")) is not None:
        following = following.masked_fill(documents[:, 1:] != documents[:, :-1], IGNORE_INDEX)
    if (mask := batch.get("attention_mask")) is not None and mask.ndim == 2:
        following = following.masked_fill(mask[:, :-1] == 0, IGNORE_INDEX)  # padding predicts nothing
    return torch.nn.functional.pad(following, (0, 1), value=IGNORE_INDEX)


class VocabShard(NamedTuple):
    """The weight holds rows `start` onwards of a head that is sharded over `group` in rank order.

    Every rank passes the same hidden states and targets, and gets the whole loss and the whole
    gradient of the hidden states. Shards may differ in size.
    """

    group: ProcessGroup
    start: int


class Partition(NamedTuple):
    """`mark(tensor, dims)` shards an XLA tensor. `dims` has a letter for each: b(atch), t(ime), d, v."""

    devices: int = 1
    mark: Callable[[Tensor, str], Tensor] = lambda tensor, dims: tensor


ChoosePartition = Callable[[int, int, int], Partition]  # from the rows, their length and the vocabulary


def unpartitioned(rows: int, length: int, vocabulary: int) -> Partition:
    return Partition()


class LossOptions(NamedTuple):
    """The gradients are those of `cross_entropy_scale * cross_entropy + z_loss_scale * z_loss`."""

    z_loss: float
    softcap: float | None
    matmul_dtype: torch.dtype
    shard: VocabShard | None = None
    choose_partition: ChoosePartition = unpartitioned
    cross_entropy_scale: Tensor | float = 1.0
    z_loss_scale: Tensor | float = 1.0

    @property
    def accum_dtype(self) -> torch.dtype:
        """The dtype of everything but the matmuls: at least float32."""
        return torch.promote_types(self.matmul_dtype, torch.float32)

    def probability_scale(self, log_z: Tensor) -> Tensor:
        """A logit's gradient is its probability times this, minus `cross_entropy_scale` at the target."""
        return self.cross_entropy_scale + self.z_loss_scale * (2 * self.z_loss) * log_z
