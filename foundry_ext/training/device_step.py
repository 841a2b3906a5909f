"""The device's part of a step: a microbatch, the update and an evaluation.

Whatever differs from one step to the next comes in as an argument, and whatever the host needs goes out as a
result. Besides that, only the weights, their gradients and the optimizer's state change. Nothing here counts
steps, logs or warns, and on XLA nothing reads a tensor, unless a callback or an added metric does.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from composer.core import Batch, Engine, Event, State, get_precision_context
from torch import Tensor

from foundry_ext.models.metrics import SUMMED_METRICS
from foundry_ext.models.output import HeadOutput, loss_terms
from foundry_ext.parallel.runtime import Outputs, Runtime, Scalar
from foundry_ext.training.clipping import Clipping

LossFunction = Callable[[object, Batch], object]  # of a model's outputs and their batch
Totals = dict[str, Tensor]  # the loss terms and the metric sums, added up over the microbatches so far

# Added up beside the loss terms, so that the training metrics need no device read of their own.
METRIC_SUMS = ("metric/cross_entropy", "metric/correct", "metric/count")


class Update(NamedTuple):
    """An update's results. On XLA they are tensors that the device may still be computing."""

    accepted: Tensor | bool
    grad_norm: Scalar  # before clipping
    totals: Mapping[str, Scalar]  # over the global batch
    undo: Callable[[], None]  # If it was not accepted, this restores the optimizer's counts on the host.


class DeviceStep:
    """Runs the model, the loss and the optimizer of `state`, between Composer's events.

    Args:
        state: Holds the model and the optimizer, and shows the batch, outputs and loss to callbacks.
        engine: Runs the events.
        runtime: The devices and ranks.
        loss_fn: Gives the loss of a model's outputs and their batch, in any form that Composer accepts.
        clipping: Clips the gradient.
        create_graph: Whether an algorithm differentiates the gradient.
    """

    def __init__(
        self,
        state: State,
        engine: Engine,
        runtime: Runtime,
        loss_fn: LossFunction,
        clipping: Clipping,
        create_graph: bool,
    ) -> None:
        self._state = state
        self._engine = engine
        self._runtime = runtime
        self._loss_fn = loss_fn
        self._clipping = clipping
        self._create_graph = create_graph

    def describe(self) -> str | None:
        """For the header, if there is anything to say of how a step is run."""
        return None

    def microbatch(self, batch: Batch, share: Scalar, loss_scale: float, totals: Totals) -> Totals:
        """Add `share` of a placed microbatch's gradient to the parameters', and its figures to `totals`."""
        self._show(batch)
        return self._passes(share, loss_scale, totals)

    def _passes(self, share: Scalar, loss_scale: float, totals: Totals) -> Totals:
        outputs = self._forward(self._state.model)
        loss, totals = self.score(outputs, share, loss_scale, totals)
        self.backward(lambda: loss.backward(create_graph=self._create_graph))
        return totals

    def update(self, totals: Totals, loss_scale: float, loss_limit: Scalar, norm_limit: Scalar) -> Update:
        """Clip the gradient and step the optimizer, unless the loss or the norm is at or above its limit."""
        model, optimizer, runtime = self._state.model, self._state.optimizers[0], self._runtime
        if loss_scale != 1:
            runtime.scale_gradients(model, 1 / loss_scale)
        sums, norm = runtime.global_totals(totals, runtime.gradient_norm(model))
        loss = sums["total"]
        accepted = (loss > -math.inf) & (loss < loss_limit) & (norm < norm_limit)  # false for a NaN

        def prepare_gradients() -> None:
            self._clipping.apply(model, norm)
            self._engine.run_event(Event.AFTER_TRAIN_BATCH)

        undo = runtime.update_if(accepted, prepare_gradients, optimizer)
        return Update(accepted, norm, sums, undo)

    def evaluate(self, batch: Batch) -> object:
        """The model's `eval_forward` for a placed batch."""
        return self._runtime.evaluate(self._state.model, batch)

    # The parts of `microbatch`. A pipeline calls them itself, in the order of its schedule.

    def forward(self, batch: Batch, call: Callable[[Batch], Outputs]) -> Outputs:
        self._show(batch)
        return self._forward(call)

    def _show(self, batch: Batch) -> None:
        self._state.batch = batch
        self._engine.run_event(Event.BEFORE_FORWARD)

    def _forward(self, call: Callable[[Batch], Outputs]) -> Outputs:
        state = self._state
        with self._precision():
            state.outputs = call(state.batch)
        self._engine.run_event(Event.AFTER_FORWARD)
        return state.outputs

    def score(
        self, outputs: object, share: Scalar, loss_scale: float, totals: Totals
    ) -> tuple[Tensor, Totals]:
        """The latest forward pass's weighted loss, and `totals` with its figures added."""
        state = self._state
        batch = state.batch
        self._engine.run_event(Event.BEFORE_LOSS)
        with self._precision():
            state.loss = self._loss_fn(state.outputs, state.batch)
        self._engine.run_event(Event.AFTER_LOSS)

        terms = loss_terms(state.loss)
        figures = {name: term.detach() * share for name, term in terms.items()}
        figures |= self._measure(batch, outputs)
        totals = dict(totals)
        for name, value in figures.items():
            totals[name] = totals[name] + value if name in totals else value
        return terms["total"] * (share * loss_scale), totals

    def backward(self, call: Callable[[], None]) -> None:
        self._engine.run_event(Event.BEFORE_BACKWARD)
        call()
        self._engine.run_event(Event.AFTER_BACKWARD)

    @contextlib.contextmanager
    def _precision(self) -> Iterator[None]:
        state = self._state
        with get_precision_context(state.precision, state.precision_config), self._runtime.autocast():
            yield

    @torch.no_grad()
    def _measure(self, batch: Batch, outputs: object) -> Totals:
        """The sums that our own training metrics need. Other metrics are updated here, as Composer would."""
        model = self._state.model
        metrics = list(self._state.train_metrics.values())
        sums: Totals = {}
        if isinstance(outputs, HeadOutput):
            if outputs.has_used_head:
                values = (outputs["cross_entropy"] * outputs["count"], outputs["correct"], outputs["count"])
            else:  # so the step's cross-entropy is unknown
                zero = torch.zeros((), device=self._runtime.device)
                values = (zero + math.nan, zero, zero + 1)
            sums = dict(zip(METRIC_SUMS, values, strict=True))
            metrics = [metric for metric in metrics if not isinstance(metric, SUMMED_METRICS)]
        if not metrics:
            return sums
        if isinstance(batch, Mapping) and "labels" in batch:
            # Composer's eval_forward takes the labels out of the batch, and shifts them in place.
            batch = {**batch, "labels": batch["labels"].clone()}
        evaluated = model.eval_forward(batch, outputs)
        for metric in metrics:
            placed = evaluated.to(metric.device) if isinstance(evaluated, Tensor) else evaluated
            model.update_metric(batch, placed, metric)
        return sums
