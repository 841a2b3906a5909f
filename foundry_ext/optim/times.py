"""Whether a schedule's times suit the run's length, which Composer finds out only as it trains."""

import warnings
from types import SimpleNamespace
from typing import Any

from composer.core import Time, Timestamp, TimeUnit
from composer.optim import ComposerScheduler

from foundry_ext.errors import ConfigError

_LATE = 10**15


def check_times(scheduler: ComposerScheduler, max_duration: int | str) -> None:
    """Ask for the rate at the start, and long after any warm-up."""
    late = Timestamp(epoch=_LATE, batch=_LATE, sample=_LATE, token=_LATE)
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
