"""The forward and backward passes of one training step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from composer.core import DataSpec, Engine, Event, State, get_precision_context
from composer.utils import ensure_tuple
from torch import Tensor

from foundry_ext.models.metrics import SUMMED_METRICS
from foundry_ext.models.output import HeadOutput
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.parallel.runtime import Runtime

# Recorded beside the loss terms, so that the train metrics need no device read of their own.
METRIC_SUMS = ("metric/cross_entropy", "metric/correct", "metric/count")


@dataclass(frozen=True)
class StepContext:
    """What a step needs of the run."""

    state: State
    engine: Engine
    runtime: Runtime
    data: DataSpec
    loss_fn: Callable[[Any, Any], Any]
    weighs_by_tokens: bool
    create_graph: bool


class StepMicrobatches:
    """This process's microbatches, each weighted by its share of the global batch's label tokens."""

    def __init__(self, context: StepContext) -> None:
        self._context, self._state, self._runtime = context, context.state, context.runtime
        self._data = context.data
        self._loss_scale = self._state.scaler.get_scale()
        batch = self._state.batch
        rows = self._state.device_train_microbatch_size * self._runtime.devices_per_slice
        rows = min(rows, self._data.get_num_samples_in_batch(batch))
        self.batches: Sequence[Any] = self._data.split_batch(batch, rows)
        self.totals: dict[str, Tensor] = {}

        sizes = [self._size(microbatch) for microbatch in self.batches]
        model = self._state.model
        flops = model.flops_per_batch(batch) if hasattr(model, "flops_per_batch") else 0
        local = [sum(sizes), self._data.get_num_tokens_in_batch(batch), flops]
        whole, self.tokens, self.flops = self._runtime.sum_over_data(local)
        self._shares = [size / max(whole, 1) for size in self._runtime.loss_sizes(sizes)]

    def _size(self, batch: Any) -> int:
        if not self._context.weighs_by_tokens:
            return self._data.get_num_samples_in_batch(batch)
        # A wrapper knows which labels it counts; Foundry's loaders miscount T5's.
        if hasattr(self._state.model, "targets"):
            return int((self._state.model.targets(batch) != IGNORE_INDEX).sum())
        return self._data.get_num_tokens_in_batch(batch, token_type="loss_generating")

    def place(self, index: int) -> Any:
        return self._data.microbatch_transforms(self._state.device.batch_to_device(self.batches[index]))

    def run(self, index: int) -> None:
        self._state.microbatch = (index, len(self.batches))
        loss = self.score(index, self.forward(index, self._state.model))
        self.backward(lambda: loss.backward(create_graph=self._context.create_graph))

    def forward(self, index: int, call: Callable[[Any], Any]) -> Any:
        state = self._state
        state.batch = self.place(index)
        self._context.engine.run_event(Event.BEFORE_FORWARD)
        with get_precision_context(state.precision, state.precision_config), self._runtime.autocast():
            state.outputs = call(state.batch)
        self._context.engine.run_event(Event.AFTER_FORWARD)
        return state.outputs

    def backward(self, call: Callable[[], None]) -> None:
        self._context.engine.run_event(Event.BEFORE_BACKWARD)
        call()
        self._context.engine.run_event(Event.AFTER_BACKWARD)

    def score(self, index: int, outputs: Any) -> Tensor:
        state = self._state
        batch = state.batch
        self._context.engine.run_event(Event.BEFORE_LOSS)
        with get_precision_context(state.precision, state.precision_config), self._runtime.autocast():
            state.loss = self._context.loss_fn(state.outputs, state.batch)
        self._context.engine.run_event(Event.AFTER_LOSS)

        terms, share = _loss_terms(state.loss), self._runtime.scalar(self._shares[index])
        for name, term in terms.items():
            self._add(name, term.detach() * share)
        self._update_metrics(batch, outputs)
        return terms["total"] * (share * self._loss_scale)

    @torch.no_grad()
    def _update_metrics(self, batch: Any, outputs: Any) -> None:
        metrics = list((self._state.train_metrics or {}).values())
        if isinstance(outputs, HeadOutput):
            sums = (outputs["cross_entropy"] * outputs["count"], outputs["correct"], outputs["count"])
            for name, value in zip(METRIC_SUMS, sums, strict=True):
                self._add(name, value)
            metrics = [metric for metric in metrics if not isinstance(metric, SUMMED_METRICS)]
        if metrics:
            # Composer's eval_forward takes the labels out of the batch, and shifts them in place.
            own = {**batch, "labels": batch["labels"].clone()} if _has_labels(batch) else batch
            evaluated = self._state.model.eval_forward(own, outputs)
            for metric in metrics:
                self._state.model.update_metric(own, _on_metric_device(evaluated, metric), metric)

    def _add(self, name: str, value: Tensor) -> None:
        self.totals[name] = self.totals[name] + value if name in self.totals else value


def _on_metric_device(outputs: Any, metric: Any) -> Any:
    return outputs.to(metric.device) if isinstance(outputs, Tensor) else outputs


def _has_labels(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "labels" in batch


def _loss_terms(loss: Any) -> dict[str, Tensor]:
    """Any loss that Composer accepts, as scalars by name, with their `total`."""
    if isinstance(loss, Tensor):
        return {"total": loss.mean()}
    named = (
        loss.items()
        if isinstance(loss, Mapping)
        else ((f"loss{i}", term) for i, term in enumerate(ensure_tuple(loss)))
    )
    terms = {name: term.mean() for name, term in named}
    return terms if "total" in terms else {"total": torch.stack(list(terms.values())).sum(), **terms}
