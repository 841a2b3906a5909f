"""The one conversion from a time, such as 10ba, 1e9tok or 0.2dur, to training steps."""

import math
from dataclasses import dataclass

from foundry_ext.config.values import split_time


@dataclass(frozen=True)
class StepSize:
    """How much of each unit of time one step takes. None where that isn't known."""

    rows: int
    tokens: float
    max_duration: int | str | None
    epochs: float | None = None
    seconds: float | None = None

    def steps_until(self, time: int | str | None) -> int | None:
        """The steps that begin before `time`. None if its unit's size isn't known."""
        if time is None:
            return None
        amount, unit = split_time(time)
        if unit == "dur":
            run_amount, run_unit = split_time(self.max_duration or "0dur")
            if run_unit == "ep":  # an epoch's last step may be short
                amount, unit = amount * run_amount, "ep"
            elif run_unit != "dur" and (run_steps := self.steps_until(self.max_duration)) is not None:
                amount, unit = amount * run_steps, "ba"
        per_step = {"ba": 1, "sp": self.rows, "tok": self.tokens, "ep": self.epochs, "sec": self.seconds}
        size = per_step.get(unit)
        if not size:
            return None
        return math.ceil(round(amount / size, 6))  # rounded, or 0.7 of 10 steps could be a little over 7
