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
from typing import TypedDict

import numpy as np
from composer.core import Callback
from composer.loggers import Logger

from foundry_ext.errors import TrainingError
from foundry_ext.training.state import RunState

Figures = tuple[float, float]  # a loss and a gradient norm
Rollback = tuple[
    int, int, int
]  # the step at which its spike began, and the first and last that it leaves out

_HISTORY = 64
_ENOUGH_HISTORY = 16
_DEVIATIONS = 6
_NORM_FACTOR = 20  # A healthy run's gradient norm can be ten times its level for a step.
_LONGEST_SPIKE = 20  # in steps; what lasts longer is a new level
_STEPS_BACK = (1, 8, 32)  # For each try, how many steps before the spike's first are left out too.
_SAME_SPIKE = 32  # A spike within this many steps of a rollback's last shows that the rollback failed.


class RollBack(Exception):
    """Leaves `Trainer.fit`. The run is to go back to before `first`, and leave out `first` to `last`."""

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


class _Saved(TypedDict):
    history: list[Figures]
    streak: list[Figures]
    rollbacks: list[Rollback]


class LossSpikes(Callback):
    """Judges each step, and sets the next one's limits. It goes before the callbacks that record or save.

    Args:
        mode: The run's `loss_spikes`: warn, skip or rollback.
    """

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._verdict: RollBack | TrainingError | None = None
        self.forget()

    def forget(self) -> None:
        self._history: deque[Figures] = deque(maxlen=_HISTORY)  # of steps that were no spike
        self._streak: list[Figures] = []  # of the spike that is under way
        self.rollbacks: list[Rollback] = []

    def state_dict(self) -> _Saved:
        return {"history": list(self._history), "streak": self._streak, "rollbacks": self.rollbacks}

    def load_state_dict(self, state: _Saved) -> None:
        self._history = deque(state["history"], maxlen=_HISTORY)
        self._streak, self.rollbacks = list(state["streak"]), list(state["rollbacks"])

    def fit_start(self, state: RunState, logger: Logger) -> None:
        self._set_limits(state, int(state.timestamp.batch) + 1)

    def batch_end(self, state: RunState, logger: Logger) -> None:
        state.when_read(lambda: self._judge(state))

    def batch_checkpoint(self, state: RunState, logger: Logger) -> None:
        """By now the step is in metrics.jsonl, and it has not yet been evaluated or saved."""
        state.when_read(self._raise_verdict)

    eval_before_all = batch_checkpoint

    def _raise_verdict(self) -> None:
        verdict, self._verdict = self._verdict, None
        if verdict is not None:
            raise verdict

    def _set_limits(self, state: RunState, step: int) -> None:
        self._limits = limits(self._history)
        if self._is_left_out(step):
            state.update_limits = (-math.inf, -math.inf)
        elif self._mode != "warn":
            state.update_limits = self._limits

    def _is_left_out(self, step: int) -> bool:
        return self._mode == "rollback" and any(first <= step <= last for _, first, last in self.rollbacks)

    def _judge(self, state: RunState) -> None:
        record = state.step_record
        step = int(record["step"])
        figures = (float(record["loss"]), float(record["grad_norm"]))
        if self._is_left_out(step):
            record["spike"], self._streak = "rollback", []
        elif not all(map(math.isfinite, figures)):
            pass  # max_skipped_steps decides
        elif all(value < limit for value, limit in zip(figures, self._limits, strict=True)):
            self._history.append(figures)
            self._streak = []
        else:
            record["spike"] = self._handle_spike(step, figures)
        self._set_limits(state, step + 1)

    def _handle_spike(self, step: int, figures: Figures) -> str:
        """Returns what was done about it."""
        (loss, norm), (loss_limit, norm_limit) = figures, self._limits
        is_in_loss = loss >= loss_limit
        name, value, limit = ("loss", loss, loss_limit) if is_in_loss else ("gradient norm", norm, norm_limit)
        spike = (
            f"Step {step} is a spike: its {name} is {value:.4g}, and the steps before it allow {limit:.4g}."
        )
        self._streak.append(figures)
        is_too_long = len(self._streak) > _LONGEST_SPIKE
        # A high loss may come from damaged weights. A high norm alone did no harm: its update was skipped.
        if self._mode == "rollback" and is_in_loss:
            # If the spike directly follows a rollback, no update has touched the restored weights. The data
            # is then at fault, and skipping its batches is enough.
            follows_rollback = self._is_left_out(step - len(self._streak))
            if is_too_long or not follows_rollback:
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
