"""A way to see values that exist only inside attention and the fused loss."""

from typing import Protocol

from torch import Tensor

from foundry_ext.ops.attention.pattern import Pattern


class Observer(Protocol):
    def see_attention(self, query: Tensor, key: Tensor, pattern: Pattern) -> None:
        """The inputs of an attention call, as [batch, heads, length, width]."""

    def see_head(self, log_sum_exp: Tensor, counted: Tensor | None = None) -> None:
        """One value for each of some tokens. All have a label, or else those that are `counted`."""


# Empty, except during a pass that is made to be observed. Module hooks can't reach these values.
observers: list[Observer] = []
