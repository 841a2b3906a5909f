"""What the fused loss computes for one token, shared by the ways of sweeping over the logits."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

IGNORE_INDEX = -100

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of the hidden states, the weight and the bias; None where not wanted."""


class VocabShard(NamedTuple):
    """The weight holds rows `start` onwards of a head that `group` shares out in rank order.

    Every rank passes the same hidden states and targets, and gets the whole loss and the whole
    gradient of the hidden states. Shards may differ in size.
    """

    group: "ProcessGroup"
    start: int


class Objective(NamedTuple):
    """The loss's settings. Gradients are of the two terms, each times its scale."""

    z_loss: float
    softcap: float | None
    product_dtype: torch.dtype
    shard: VocabShard | None = None
    cross_entropy_scale: Tensor | float = 1.0
    z_loss_scale: Tensor | float = 1.0

    @property
    def exact_dtype(self) -> torch.dtype:
        """The type of everything but the matrix products."""
        return torch.promote_types(self.product_dtype, torch.float32)

    def probability_scale(self, log_sum: Tensor) -> Tensor:
        """A logit's gradient is its probability times this, less `cross_entropy_scale` at the target."""
        return self.cross_entropy_scale + self.z_loss_scale * (2 * self.z_loss) * log_sum
