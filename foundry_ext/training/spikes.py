"""Loss spikes: recognise them from the recent steps, and warn, skip the update or ask for a rollback.

Every rank sees the same losses and norms, and the history is saved with the run, so each decision is the
same on all ranks and after a resume. A step's limits are fixed before it, so that the device can apply them.
"""

import itertools
import math
import statistics
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from composer.core import Callback, State
from composer.loggers import Logger

from foundry_ext.errors import TrainingError
from foundry_ext.training.late_reads import when_read
from foundry_ext.training.trainer import RuntimeTrainer

Figures = tuple[float, float]  # a loss and a gradient norm

_HISTORY = 64
_ENOUGH_HISTORY = 16
_DEVIATIONS = 6
_NORM_FACTOR = 20  # A healthy run's gradient norm can be ten times its level for a step.
_LONGEST_SPIKE = 20  # in steps; what lasts longer is a new level
_STEPS_BACK = (1, 8, 32)  # at each try, how many batches before the spike's first are stepped over too
_SAME_SPIKE = 32  # One that comes within this many steps of the last shows that the rollback failed.


class RollBack(Exception):
    """Leaves `Trainer.fit`. The run is to go back to before `first`, and step over `first` to `last`."""

    def __init__(self, first: int, last: int, reason: str) -> None:
        super().__init__(reason)
        self.first, self.last = first, last


def limits(history: Sequence[Figures]) -> Figures:
    """The loss and the gradient norm from which the next step counts as a spike."""
    if not history:
        return math.inf, math.inf
    losses = [loss for loss, _ in history]
    if len(history) < _ENOUGH_HISTORY:  # Nothing is known of the noise yet, so only a blow-up counts.
        return _as_float32(2 * max(map(abs, losses)) + 2), math.inf
    level, spread = _level_and_spread(losses)
    log_level, log_spread = _level_and_spread([math.log(max(norm, 1e-30)) for _, norm in history])
    log_limit = log_level + max(_DEVIATIONS * log_spread, math.log(_NORM_FACTOR))
    return (
        _as_float32(level + max(_DEVIATIONS * spread, 0.1 * abs(level), 0.25)),
        _as_float32(math.exp(min(log_limit, 80))),
    )


def _level_and_spread(values: list[float]) -> tuple[float, float]:
    """The spread comes from the changes between steps, so that a falling curve doesn't pass for noise."""
    squares = [(after - before) ** 2 for before, after in itertools.pairwise(values)]
    return statistics.median(values[-_HISTORY // 2 :]), math.sqrt(statistics.fmean(squares) / 2)


def _as_float32(value: float) -> float:
    """A device compares in float32, and must come to the host's verdict."""
    return float(np.float32(min(value, 1e38)))


class LossSpikes(Callback):
    """Goes before the callbacks that record or save a step. Call `watch` before training."""

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._verdict: RollBack | TrainingError | None = None
        self.forget()

    def forget(self) -> None:
        self._history: deque[Figures] = deque(maxlen=_HISTORY)  # of steps that were no spike
        self._streak: list[Figures] = []  # of the spike that is under way
        # For each rollback: its spike's first step, and the first and last of those that are stepped over.
        self.rollbacks: list[tuple[int, int, int]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self._history), "streak": self._streak, "rollbacks": self.rollbacks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = deque(state["history"], maxlen=_HISTORY)
        self._streak, self.rollbacks = list(state["streak"]), list(state["rollbacks"])

    def watch(self, trainer: RuntimeTrainer) -> None:
        self._trainer = trainer

    def fit_start(self, state: State, logger: Logger) -> None:
        self._set_limits(int(state.timestamp.batch) + 1)

    def batch_end(self, state: State, logger: Logger) -> None:
        when_read(state, lambda: self._judge(state.step_record))

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        """The step has been recorded by now, and is neither evaluated nor saved."""
        when_read(state, self._raise_verdict)

    eval_before_all = batch_checkpoint

    def _raise_verdict(self) -> None:
        verdict, self._verdict = self._verdict, None
        if verdict is not None:
            raise verdict

    def _set_limits(self, step: int) -> None:
        self._limits = limits(self._history)
        if self._mode != "warn":
            self._trainer.update_limits = (-math.inf, -math.inf) if self._steps_over(step) else self._limits

    def _steps_over(self, step: int) -> bool:
        return self._mode == "rollback" and any(first <= step <= last for _, first, last in self.rollbacks)

    def _judge(self, record: dict[str, Any]) -> None:
        step, figures = record["step"], (record["loss"], record["grad_norm"])
        if self._steps_over(step):
            record["spike"], self._streak = "rollback", []
        elif not all(map(math.isfinite, figures)):
            pass  # max_skipped_steps decides
        elif all(value < limit for value, limit in zip(figures, self._limits, strict=True)):
            self._history.append(figures)
            self._streak = []
        else:
            record["spike"] = self._meet_spike(step, figures)
        self._set_limits(step + 1)

    def _meet_spike(self, step: int, figures: Figures) -> str:
        """Returns what was done about it."""
        which = 0 if figures[0] >= self._limits[0] else 1
        spike = (
            f"Step {step} is a spike: its {('loss', 'gradient norm')[which]} is {figures[which]:.4g}, and "
            f"the steps before it allow {self._limits[which]:.4g}."
        )
        self._streak.append(figures)
        is_too_long = len(self._streak) > _LONGEST_SPIKE
        # A gradient alone has done no harm yet: its update was left out.
        if self._mode == "rollback" and which == 0:
            # Bad batches that follow those stepped over are skipped as they come, with sound weights.
            if is_too_long or not self._steps_over(step - len(self._streak)):
                self._verdict = self._plan_rollback(step, spike)
            return "rollback"
        if is_too_long:
            self._history, self._streak = deque(self._streak, maxlen=_HISTORY), []
            warnings.warn(
                f"The spike has lasted until step {step}, so it now counts as the run's level. If the data "
                "hasn't changed there, the run has diverged: lower the learning rate.",
                stacklevel=1,
            )
        elif len(self._streak) == 1 and self._mode == "warn":
            warnings.warn(f"{spike} loss_spikes: skip or rollback would undo it.", stacklevel=1)
        elif len(self._streak) == 1:
            warnings.warn(f"{spike} Its update is left out.", stacklevel=1)
        return "warn" if self._mode == "warn" else "skip"

    def _plan_rollback(self, step: int, spike: str) -> RollBack | TrainingError:
        began = step
        if self.rollbacks and step <= self.rollbacks[-1][2] + _SAME_SPIKE:
            began = self.rollbacks[-1][0]
        tries = sum(other == began for other, _, _ in self.rollbacks)
        if tries == len(_STEPS_BACK):
            return TrainingError(
                f"{spike} {tries} rollbacks have not got past the spike of step {began}, so the run stops. "
                "Start a new one from a checkpoint with load_path and a lower learning rate or, if the data "
                "changes there, continue this one with loss_spikes=skip."
            )
        first = max(began - _STEPS_BACK[tries], 1)
        self.rollbacks = [*self.rollbacks, (began, first, step)]
        return RollBack(first, step, f"{spike} Try {tries + 1} of {len(_STEPS_BACK)}:")
