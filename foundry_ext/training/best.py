"""`keep_best` and `patience`: follow an evaluation figure, save if it improves, and stop if it doesn't."""

import math
import statistics
from typing import TypedDict

from composer.core import Callback
from composer.loggers import Logger

from foundry_ext.checkpoint.checkpointer import Checkpointer
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.redaction import hide_in_text
from foundry_ext.training.direction import known_direction
from foundry_ext.training.figures import evaluation_figures, figure_name, labelled
from foundry_ext.training.state import RunState


class Best(TypedDict):
    step: int
    value: float
    folder: str  # where it was saved, since a run may move to another save_folder


class _Saved(TypedDict):
    goal: str
    best: Best | None
    judged_step: int
    evaluations_since: int


class KeepBest(Callback):
    """Judges each evaluation, and tells the checkpointer which step to keep. It goes before that callback.

    A figure that several evaluators report is their mean, unless its name has one's label.

    Args:
        checkpointer: Saves the run, and has its config.
    """

    def __init__(self, checkpointer: Checkpointer) -> None:
        config = checkpointer.config
        self._checkpointer = checkpointer
        self.figure = config.keep_best or ""
        self._direction = config.keep_best_direction or known_direction(self.figure)
        self._goal = f"{self._direction} {self.figure}"
        self._values: list[float] = []
        self.forget()

    def forget(self) -> None:
        self._set_best(None)
        self._judged_step = -1
        self._evaluations_since = 0

    def _set_best(self, best: Best | None) -> None:
        self.best = best
        self._checkpointer.best_step = best["step"] if best else None

    def state_dict(self) -> _Saved:
        return {
            "goal": self._goal,
            "best": self.best,
            "judged_step": self._judged_step,
            "evaluations_since": self._evaluations_since,
        }

    def load_state_dict(self, state: _Saved) -> None:
        if state["goal"] == self._goal:
            self._set_best(state["best"])
            self._judged_step, self._evaluations_since = state["judged_step"], state["evaluations_since"]

    def check(self, state: RunState) -> None:
        """Refuse, before training, what could give no best checkpoint."""
        if not state.evaluators:
            raise ConfigError("keep_best needs evaluations. Add an eval_loader, or a dataset.eval_fraction.")
        names: list[str] = []
        for label, metrics in state.eval_metrics.items():
            for name in filter(None, map(figure_name, metrics)):
                names += [name, labelled(name, label)]
        if self.figure not in names:
            raise ConfigError(
                f"keep_best: this run has no figure '{self.figure}'.{nearest_hint(self.figure, names)} "
                f"It has {', '.join(sorted(set(names)))}."
            )
        if self._direction is None:
            raise ConfigError(
                f"keep_best: is a lower or a higher {self.figure} better? Set keep_best_direction to that."
            )

    def eval_end(self, state: RunState, logger: Logger) -> None:
        for name, value in evaluation_figures(state).items():
            if self.figure in (name, labelled(name, state.dataloader_label)):
                self._values.append(value)

    def eval_after_all(self, state: RunState, logger: Logger) -> None:
        values, self._values = self._values, []
        step, checkpointer = int(state.timestamp.batch), self._checkpointer
        if step == self._judged_step:
            return
        self._judged_step = step
        if not values:
            raise ConfigError(f"keep_best: {self.figure} is not a single number. Name another figure.")
        value = checkpointer.step_ranks.broadcast(statistics.fmean(values))
        is_better = self._is_better(value)
        # A signal, or the end of training, may have saved this step before its evaluation.
        checkpointer.mark_changed(state, must_save=is_better)
        if is_better:
            folder = hide_in_text(checkpointer.folder.store.uri())
            self._set_best({"step": step, "value": value, "folder": folder})
            self._evaluations_since = 0
            return
        self._evaluations_since += 1
        patience = checkpointer.config.patience
        if patience and self._evaluations_since >= patience and state.timestamp < state.max_duration:
            count = self._evaluations_since
            state.stop_training(
                f"{self.figure} has not improved in {count} evaluation{'s' if count > 1 else ''}"
            )

    eval_standalone_end = eval_after_all  # for eval_first

    def _is_better(self, value: float) -> bool:
        if not math.isfinite(value):
            return False
        if self.best is None:
            return True
        return value < self.best["value"] if self._direction == "lower" else value > self.best["value"]
