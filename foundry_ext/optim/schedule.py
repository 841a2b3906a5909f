"""The learning-rate schedules that Composer and Foundry lack."""

import math
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from composer.core import State, Time, Timestamp, TimeUnit
from composer.optim import ComposerScheduler
from composer.optim.scheduler import _convert_time

from foundry_ext.errors import ConfigError
from foundry_ext.optim.base import check_range

# From the share of the decay that has passed, the share of the drop.
_DECAYS: dict[str, Callable[[float], float]] = {"linear": float, "sqrt": math.sqrt}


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


class WarmupStableDecayScheduler(ComposerScheduler):
    """Climbs from zero until `t_warmup`, holds, and falls to `alpha_f` over the run's last `t_decay`.

    Nothing before the decay depends on the run's length, so until then a run can be lengthened or branched.
    """

    def __init__(
        self,
        t_warmup: str | Time,
        t_decay: str | Time = "0.2dur",
        decay: str = "linear",
        alpha_f: float = 0.0,
    ) -> None:
        self.t_warmup = Time.from_input(t_warmup, default_int_unit="ba")
        self.t_decay = Time.from_input(t_decay, default_int_unit="ba")
        if decay not in _DECAYS:
            raise ValueError(f"decay must be {' or '.join(_DECAYS)}, not {decay!r}.")
        check_range("alpha_f", alpha_f, 0)
        if alpha_f > 1:
            raise ValueError(f"alpha_f is the last rate as a share of lr, so at most 1, not {alpha_f}.")
        self.decay, self.alpha_f = decay, alpha_f
        self._has_stepped = False

    def __call__(self, state: State, ssr: float = 1.0) -> float:
        factor = self._factor(state, lambda unit: state.timestamp.get(unit).value)
        if not self._has_stepped and state.timestamp.batch > 0:
            self._has_stepped = True
            self._warn_of_a_jump(state, factor)
        return factor

    def _factor(self, state: State, elapsed: Callable[[TimeUnit], float]) -> float:
        warmup, length, end = (_convert_time(time, state) for time in (self.t_warmup, self.t_decay, "1dur"))
        rising = elapsed(warmup.unit) / warmup.value if warmup.value else 1.0
        passed = (elapsed(end.unit) - (end - length).value) / length.value if length.value else 0.0
        falling = 1 - (1 - self.alpha_f) * _DECAYS[self.decay](min(max(passed, 0.0), 1.0))
        return min(rising, falling)

    def _warn_of_a_jump(self, state: State, factor: float) -> None:
        """The optimizer still holds the rate that the checkpoint's own schedule gave a step ago."""
        group, step = state.optimizers[0].param_groups[0], int(state.timestamp.batch)
        if not group["initial_lr"]:
            return
        before = group["lr"] / group["initial_lr"]
        expected = self._factor(state, lambda unit: state.timestamp.get(unit).value * (step - 1) / step)
        # A step's worth of slack, since steps differ in their number of tokens.
        if abs(before - expected) > abs(factor - expected) + 1e-6:
            warnings.warn(
                f"The learning rate jumps from {before:.0%} to {factor:.0%} of optimizer.lr after step "
                f"{step + 1}: that checkpoint was saved on another schedule. To avoid this, start from one "
                "of the stable phase, with max_duration at least t_decay beyond it.",
                stacklevel=1,
            )


def check_times(scheduler: ComposerScheduler, max_duration: int | str) -> None:
    """Refuse times that don't suit the run's length, which Composer would find out only as it trains."""
    late = Timestamp(epoch=10**15, batch=10**15, sample=10**15, token=10**15)  # long after any warm-up
    for timestamp in (Timestamp(), late):
        state: Any = SimpleNamespace(
            max_duration=Time.from_input(max_duration, TimeUnit.EPOCH),
            dataloader_len=Time(10**9, TimeUnit.BATCH),
            timestamp=timestamp,
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                scheduler(state)
        except Exception as error:  # Any other kind may only mean that a plugin needs a real State.
            if isinstance(error, ValueError | RuntimeError) and "unit" in str(error):
                raise ConfigError(
                    f"The scheduler's times don't suit max_duration: {max_duration}. "
                    f"{str(error).rstrip('.')}. Use the same unit for all, or a share such as 0.1dur."
                ) from None
