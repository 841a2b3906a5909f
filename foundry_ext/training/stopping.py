"""Runs that a callback ends before `max_duration`."""

import json

from composer.callbacks import EarlyStopper, ThresholdStopper
from composer.core import Callback
from composer.loggers import Logger

from foundry_ext.checkpoint.checkpointer import Checkpointer
from foundry_ext.config import without_secrets
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.training.figures import figure_name
from foundry_ext.training.state import RunState

_DECIDING_KEYS = ("max_duration", "callbacks", "keep_best", "keep_best_direction", "patience")


class RememberedStop(Callback):
    """Saves `state.stop_reason` with the run. It holds until a setting that could have decided it changes.

    Args:
        checkpointer: Saves the run, and has its config. This callback goes before it.
    """

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        config = without_secrets(checkpointer.config)
        self._settings = json.dumps([config.get(key) for key in _DECIDING_KEYS], sort_keys=True, default=str)
        self.reason: str | None = None

    def state_dict(self) -> dict[str, str]:
        return {"reason": self.reason, "settings": self._settings} if self.reason else {}

    def load_state_dict(self, state: dict[str, str]) -> None:
        self.reason = state["reason"] if state["settings"] == self._settings else None

    def batch_checkpoint(self, state: RunState, logger: Logger) -> None:
        if state.stop_reason and not self.reason:
            self.reason = state.stop_reason
            self._checkpointer.mark_changed(state)

    epoch_checkpoint = fit_end = batch_checkpoint


def resolve_monitors(state: RunState) -> None:
    """Let Composer's stoppers name a figure either way, and refuse a wrong name before training."""
    metrics = {**state.eval_metrics, "train": state.train_metrics}
    for stopper in state.callbacks:
        if not isinstance(stopper, EarlyStopper | ThresholdStopper):
            continue
        label, monitor = stopper.dataloader_label, stopper.monitor
        if label not in metrics:
            raise ConfigError(
                f"early_stopper: there is no dataloader_label '{label}'. This run has {', '.join(metrics)}."
            )
        if monitor in metrics[label]:
            continue
        known = {figure_name(metric) or metric: metric for metric in metrics[label]}
        if label == "train":
            known = {name.removeprefix("eval_"): metric for name, metric in known.items()}
        if monitor not in known:
            raise ConfigError(
                f"early_stopper: {label} has no figure '{monitor}'.{nearest_hint(monitor, known)} "
                f"It has {', '.join(known)}."
            )
        stopper.monitor = known[monitor]
