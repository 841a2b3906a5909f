"""T5's learning-rate schedule."""

import math

from composer.core import State, Time
from composer.optim import ComposerScheduler
from composer.optim.scheduler import _convert_time


class InverseSquareRootScheduler(ComposerScheduler):
    """The full learning rate until `t_warmup`, then √(t_warmup / t) of it.

    Foundry's `inv_sqrt_with_warmup` has the same tail when `t_scale` is `t_warmup`, but climbs from zero.
    """

    def __init__(self, t_warmup: str | Time = "10000ba") -> None:
        self.t_warmup = Time.from_input(t_warmup, default_int_unit="ba")
        if self.t_warmup.value <= 0:
            raise ValueError(f"t_warmup must be above 0, such as 10000ba, not {t_warmup}.")

    def __call__(self, state: State, ssr: float = 1.0) -> float:
        warmup = _convert_time(self.t_warmup, state, ssr=ssr)
        length = max(warmup.value, 1)  # A fraction of a short run can round down to nothing.
        return math.sqrt(length / max(state.timestamp.get(warmup.unit).value, length))
