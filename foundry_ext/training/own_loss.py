"""A subclass's own loss in a run: check its kind of mean before the first step, and evaluate its terms."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace

import torch
from composer.core import Batch, Callback, DataSpec
from composer.loggers import Logger
from composer.utils import model_eval_mode
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchmetrics import MeanMetric

from foundry_ext.data.batches import without_filler
from foundry_ext.errors import ConfigError
from foundry_ext.evaluation.likelihood import HeldOutTerms
from foundry_ext.models.output import HeadOutput
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.training.clipping import Clipping
from foundry_ext.training.device_step import DeviceStep, LossFunction
from foundry_ext.training.microbatches import StepMicrobatches
from foundry_ext.training.state import RunState

log = logging.getLogger(__name__)

# The share of a gradient's norm that rounding may change when a batch is split.
_ROUNDING = {"fp32": 1e-3, "amp_bf16": 0.1, "amp_fp16": 0.1, "amp_fp8": 0.25}
_NO_EVENTS = SimpleNamespace(run_event=lambda event: None)


class MeanCheck(Callback):
    """Refuses a loss whose gradient would depend on the layout or the microbatch size.

    It takes a few rows of the first batch through the run's own passes, whole and in halves. It compares
    gradients, since values can't tell: DPO's loss starts as log 2 for every row.

    Args:
        runtime: The devices and ranks.
        data: The training loader.
        loss_fn: The run's loss.
    """

    def __init__(self, runtime: Runtime, data: DataSpec, loss_fn: LossFunction) -> None:
        self._runtime, self._data, self._loss_fn = runtime, data, loss_fn
        self._is_due = True

    def batch_start(self, state: RunState, logger: Logger) -> None:
        model, batch = state.model, state.batch
        if not self._is_due or "total" in model.batch_dependent_terms:
            return
        self._is_due, self._state = False, state
        attributes = dict(vars(model))
        buffers = {
            name: each.clone() for name, each in model.named_buffers() if not name.startswith("model.")
        }
        # The step seeds the generators afterwards. Compiled blocks mustn't learn the trial's shapes.
        with model_eval_mode(model), torch.compiler.set_stance("force_eager"):
            self._check(self._sample(batch))
        state.batch, state.outputs, state.loss = batch, None, None
        # A loss may count its calls, or keep a running mean.
        for name in [name for name, value in vars(model).items() if isinstance(value, int | float | Tensor)]:
            delattr(model, name)
        model.__dict__.update(attributes)
        for name, value in buffers.items():
            model.get_buffer(name).detach().copy_(value)

    def _sample(self, batch: Batch) -> Batch:
        """Two halves. If the data's rows can differ in their numbers of labels, the halves surely do."""
        devices = self._runtime.devices_per_slice
        rows = (4 if self._state.device_train_microbatch_size >= 4 else 2) * devices
        if self._data.get_num_samples_in_batch(batch) < rows:
            batch = tree_map_only(Tensor, lambda each: torch.cat([each] * rows) if each.ndim else each, batch)
        sample = dict(tree_map_only(Tensor, torch.clone, self._data.split_batch(batch, rows)[0]))
        if "labels" in batch and ("sequence_id" in batch or (batch["labels"] == IGNORE_INDEX).any()):
            fewer = min(sample["labels"].chunk(2), key=lambda half: int((half != IGNORE_INDEX).sum()))
            fewer[(fewer != IGNORE_INDEX).cumsum(1) % 2 == 0] = IGNORE_INDEX
        return sample

    def _check(self, whole: Batch) -> None:
        model = self._state.model
        name, declared = type(model).__name__.removeprefix("FSDP").removeprefix("DDP"), model.mean_over
        halves = self._data.split_batch(whole, self._data.get_num_samples_in_batch(whole) // 2)
        precision = self._runtime.precision if model.hf_model.dtype.itemsize >= 4 else "amp_bf16"
        allowed = _ROUNDING[precision] * self._norm(declared, [whole], [])
        difference = self._norm(declared, [whole], halves)
        if difference <= allowed:
            return
        if math.isnan(difference + allowed) or self._norm(declared, [whole], [whole]) > difference / 4:
            log.info("%s.loss is random, or needs whole microbatches, so its mean_over is unchecked.", name)
            return
        other = "rows" if declared == "tokens" else "tokens"
        remedy = 'Return means over the label tokens, or over the rows with mean_over = "rows".'
        if self._norm(other, [whole], halves) <= _ROUNDING[precision] * self._norm(other, [whole], []):
            remedy = f'Add this line to the class:\n    mean_over = "{other}"'
            if not self._runtime.config.accumulate_train_batch_on_tokens:
                remedy = "Remove accumulate_train_batch_on_tokens: false."
        raise ConfigError(
            f"{name}.loss is not a mean over {declared}, so its gradient would depend on the layout and the "
            f"microbatch size. {remedy}\nIf a term depends on the batch by design, name it instead:\n"
            '    batch_dependent_terms = ("total",)'
        )

    def _norm(self, mean_over: str, added: Sequence[Batch], subtracted: Sequence[Batch]) -> float:
        """The norm of one step's gradient less another's, over all ranks."""
        state, runtime = self._state, self._runtime
        state.batch = added[0]
        step = DeviceStep(state, _NO_EVENTS, runtime, self._loss, Clipping([], runtime), create_graph=False)
        trial = StepMicrobatches(state, runtime, step, self._data, weighs_by_tokens=mean_over == "tokens")
        trial.loss_scale = min(trial.loss_scale, 128)  # fp16's first scale is meant to overflow
        trial.batches = [*added, *subtracted]
        if mean_over == "rows":
            trial.batches = [without_filler(each, self._data) for each in trial.batches]
        trial.shares = trial.shares_of(added) + [-share for share in trial.shares_of(subtracted)]
        runtime.forward_backward(state.model, trial)
        norm = float(runtime.gradient_norm(state.model))
        state.optimizers[0].zero_grad(set_to_none=True)
        return norm

    def _loss(self, outputs: object, batch: Batch) -> object:
        """The run's loss, with no gradient through the terms that depend on the batch by design."""
        model = self._state.model
        try:
            loss = self._loss_fn(outputs, batch)
        except Exception:
            # It may take only the run's own shapes; if not, the step raises this again. The other ranks
            # still expect a backward pass through every parameter.
            if not isinstance(outputs, HeadOutput):
                raise
            used = [each.sum() for each in model.parameters() if type(each) is nn.Parameter]
            return (outputs["loss"] + sum(used)) * math.nan
        named = [outputs.get("load_balancing")] if isinstance(outputs, Mapping) else []
        if isinstance(loss, Mapping):
            named += [loss.get(name) for name in model.batch_dependent_terms]
        for term in named:
            if term is not None and term.requires_grad:
                term.register_hook(torch.zeros_like)
        return loss


class EvaluatedTerms(Callback):
    """Reports each term of the loss as `eval_<term>`. It must come before what reads the metrics.

    Args:
        runtime: The devices and ranks.
        check_figures: Refuses settings that name a figure which the run lacks. It is called once the loss
            has shown which terms it has.
    """

    def __init__(self, runtime: Runtime, check_figures: Callable[[RunState], None]) -> None:
        self._runtime = runtime
        self._check_figures: Callable[[RunState], None] | None = check_figures
        self._metrics: set[str] = set()

    def batch_end(self, state: RunState, logger: Logger) -> None:
        if self._check_figures:
            terms = [name.removeprefix("loss/train/") for name in state.total_loss_dict]
            names = ["loss" if term == "total" else term for term in terms]
            for label in state.eval_metrics:
                self._set(state, label, dict.fromkeys(names, 0.0))
            self._check_once(state)

    def eval_start(self, state: RunState, logger: Logger) -> None:
        for name in self._metrics:  # or Composer would try to update them from the logits
            state.eval_metrics[state.dataloader_label].pop(name, None)
        self._terms = HeldOutTerms(state.model, self._runtime)

    def eval_after_forward(self, state: RunState, logger: Logger) -> None:
        self._terms.add(state.outputs)

    def eval_end(self, state: RunState, logger: Logger) -> None:
        means = self._terms.finish(self._runtime.ranks)
        self._set(state, state.dataloader_label, means)
        state.eval_metric_values.update({name: torch.tensor(value) for name, value in means.items()})
        self._check_once(state)

    def _set(self, state: RunState, label: str, means: Mapping[str, float]) -> None:
        """Beside Composer's own metrics, metrics.jsonl, keep_best and early_stopper find them."""
        self._metrics.update(means)
        for name, value in means.items():
            metric = state.eval_metrics[label][name] = MeanMetric("disable", sync_on_compute=False)
            metric.update(value)

    def _check_once(self, state: RunState) -> None:
        check, self._check_figures = self._check_figures, None
        if check:
            check(state)
