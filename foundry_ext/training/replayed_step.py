"""The device's part of a step, recorded once and replayed wherever no Python could have changed it."""

import functools
from collections.abc import Hashable
from types import SimpleNamespace

from composer.core import Algorithm, Batch, Callback
from torch import Tensor

from foundry_ext.models.metrics import SUMMED_METRICS
from foundry_ext.optim.base import HostCountedOptimizer, StepPart
from foundry_ext.parallel.replay_safety import declared_safe, is_safe, may_change, why_model_is_traced
from foundry_ext.parallel.runtime import Scalar
from foundry_ext.parallel.xla.replay import Recordings, tensors_of
from foundry_ext.parallel.xla.runtime import XlaRuntime
from foundry_ext.training.device_step import DeviceStep, Totals, Update

# A replay runs none of these.
_EVENTS_IN_A_RECORDING = (
    "after_forward",
    "before_loss",
    "after_loss",
    "before_backward",
    "after_backward",
    "after_train_batch",
)
# The libraries' callbacks that change nothing, and read no outputs.
_ONLOOKERS = {
    *("EarlyStopper", "ThresholdStopper", "Generate", "HuggingFaceCheckpointer", "ScheduledGarbageCollector"),
    *("LRMonitor", "MemoryMonitor", "OptimizerMonitor", "RuntimeEstimator", "SpeedMonitor"),
    *("SystemMetricsMonitor", "FDiffMetrics", "EvalGauntlet", "RunTimeoutCallback"),
}


class ReplayedStep(DeviceStep):
    """On XLA. A step in which a callback's `replay_safe` is false is traced anew."""

    _runtime: XlaRuntime

    @functools.cached_property
    def _recordings(self) -> Recordings:
        return Recordings(self._state.model)

    def describe(self) -> str:
        reason = self._why_traced() or why_model_is_traced(self._state.model)
        how = f"traced anew each time, since {reason}" if reason else "traced once and replayed"
        return f"{how}\nthe first waits for XLA to compile it, which can take minutes"

    def _why_traced(self) -> str | None:
        """The model is judged whenever a program is about to be recorded."""
        state = self._state
        if not self._runtime.config.replay_steps:
            return "replay_steps is false"
        for part in (*state.callbacks, *state.algorithms):
            if not _leaves_step_alone(part):
                return may_change(part)
        is_models_own = getattr(self._loss_fn, "__self__", None) is state.model and declared_safe(state.model)
        if not is_models_own and not is_safe(self._loss_fn):
            return may_change(getattr(self._loss_fn, "__self__", self._loss_fn))
        optimizer = state.optimizers[0]
        if not isinstance(optimizer, HostCountedOptimizer) or not is_safe(optimizer):
            return f"{type(optimizer).__name__} may keep numbers on the host"
        for name, metric in state.train_metrics.items():
            if not isinstance(metric, SUMMED_METRICS):
                return f"the metric {name} reads each microbatch's outputs"
        return None

    def _passes(self, share: Scalar, loss_scale: float, totals: Totals) -> Totals:
        trace = functools.partial(super()._passes, share, loss_scale, totals)
        if self._why_traced():
            totals = trace()
            self._runtime.run_traced()
            return totals
        state = self._state
        parameters = tensors_of(state.model)
        gradients = [each.grad for each in parameters]
        held = [*parameters, *(each for each in gradients if each is not None)]
        key = (
            tuple(each.requires_grad for each in parameters),
            tuple(each is None for each in gradients),
            loss_scale,
        )

        def passes() -> tuple[Totals, object, dict[int, Tensor]]:
            new_totals = trace()
            made = {
                index: parameter.grad
                for index, parameter in enumerate(parameters)
                if parameter.grad is not None and parameter.grad is not gradients[index]
            }
            return new_totals, state.loss, made

        batch = state.batch
        totals, state.loss, made = self._recordings.run(
            "microbatch", passes, (batch, share, totals), held, key
        )
        for index, gradient in made.items():
            parameters[index].grad = gradient
        state.outputs = None  # A replay has none, and the recording's have no data.
        return totals

    def update(self, totals: Totals, loss_scale: float, loss_limit: Scalar, norm_limit: Scalar) -> Update:
        trace = functools.partial(super().update, totals, loss_scale, loss_limit, norm_limit)
        if self._why_traced():
            return trace()
        optimizer = self._state.optimizers[0]
        undo = self._runtime.plan_update(optimizer)
        parameters = tensors_of(self._state.model)
        gradients = [each.grad for each in parameters if each.grad is not None]
        moments = [
            value
            for parameter in parameters
            for name, value in optimizer.state.get(parameter, {}).items()
            if name != "step"
        ]
        plan = optimizer.plan_step()
        arguments = (totals, loss_limit, norm_limit, [part.factors for part in plan])
        key = (tuple(each.grad is None for each in parameters), tuple(map(_options, plan)), loss_scale)
        held = [*parameters, *gradients, *moments]
        self._runtime.keeps_update_whole = True
        try:
            accepted, norm, sums = self._recordings.run("update", lambda: trace()[:3], arguments, held, key)
        finally:
            self._runtime.keeps_update_whole = False
            optimizer.plan = None
        return Update(accepted, norm, sums, undo)

    def evaluate(self, batch: Batch) -> object:
        if self._why_traced():
            return super().evaluate(batch)
        model = self._state.model

        def eval_forward(batch: Batch) -> object:
            held = tensors_of(model)
            return self._recordings.run("evaluation", lambda: model.eval_forward(batch), batch, held, None)

        return self._runtime.evaluate(SimpleNamespace(eval_forward=eval_forward), batch)


def _options(part: StepPart) -> Hashable:
    """What an update depends on besides its factors."""
    options = {name: value for name, value in part.group.items() if name not in ("params", "lr")}
    return tuple(map(id, part.parameters)), repr(options)


def _leaves_step_alone(part: Callback | Algorithm) -> bool:
    declared, kind = declared_safe(part), type(part)
    if declared is not None:
        return declared
    if kind.__module__.startswith("foundry_ext.") and isinstance(part, Callback):
        return all(getattr(kind, event) is getattr(Callback, event) for event in _EVENTS_IN_A_RECORDING)
    if kind.__module__.startswith(("composer.", "llmfoundry.")):
        return kind.__name__ in _ONLOOKERS or kind.__module__.startswith("composer.loggers.")
    return False
