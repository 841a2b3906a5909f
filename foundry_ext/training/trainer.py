"""Composer's Trainer, with our step and a Runtime's devices. All that we override in it is in this file."""

import datetime
import functools
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence

import torch
from composer import Trainer
from composer.core import Algorithm, Batch, Callback, DataSpec, Event, State, TrainerMode
from composer.models import ComposerModel
from composer.utils import collect_env, dist
from torchmetrics import Metric

from foundry_ext import foundry
from foundry_ext.data.batches import without_filler
from foundry_ext.models.description import describe
from foundry_ext.models.metrics import SUMMED_METRICS
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.training.clipping import Clipping
from foundry_ext.training.device_step import DeviceStep, LossFunction, Update
from foundry_ext.training.figures import is_number
from foundry_ext.training.state import ReadBeforePause, RunState, accepts_late_steps
from foundry_ext.training.step import StartedStep, TrainStep

log = logging.getLogger(__name__)

# What asking a loader for a batch came to. The ranks act on the highest.
_LOADED, _ENDED, _FAILED = range(3)


class LoaderFailed(Exception):
    """Leaves `Trainer.fit` on every rank at once, when a loader has raised on any, so that they can save.

    Args:
        error: What this rank's loader raised, if anything.
        is_mid_step: Whether it was the training loader, which has then begun on the next step's batch.
    """

    def __init__(self, error: Exception | None, is_mid_step: bool) -> None:
        super().__init__(error or "Another rank's loader failed.")
        self.error = error
        self.is_mid_step = is_mid_step

    def raise_own_error(self) -> None:
        if self.error is not None:
            raise self.error


class _AlreadyParallel(State):
    """Composer wraps a model in DDP unless it believes that FSDP is on."""

    fsdp_enabled = True


class _EvaluatedModel:
    """Stands for the model in Composer's evaluation loop, which would otherwise call it directly."""

    def __init__(self, model: ComposerModel, device_step: DeviceStep) -> None:
        self.eval_forward = device_step.evaluate
        self._model = model

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)


class RuntimeTrainer(Trainer):
    """Trains a model that `runtime` has already laid out. Its `state` is a `RunState`.

    Args:
        runtime: The devices and ranks.
        loss_fn: Gives the loss of a model's outputs and their batch.
        algorithms: Composer's. We apply `GradientClipping` ourselves.
        max_skipped_steps: How many steps that are not finite the run may leave out.
        callbacks: Composer's, in the order that they are to run.
        settings: The other arguments of Composer's Trainer.
    """

    state: RunState
    parameter_count: int  # of the whole model, which this rank may hold only a part of

    def __init__(
        self,
        *,
        runtime: Runtime,
        loss_fn: LossFunction,
        algorithms: Sequence[Algorithm],
        max_skipped_steps: int,
        callbacks: Sequence[Callback] = (),
        **settings: object,
    ) -> None:
        self.runtime = runtime
        clipping = Clipping(algorithms, runtime)
        # Composer spends a second asking for the processor's name, and then logs only its own version.
        get_cpu_model, collect_env.get_cpu_model = collect_env.get_cpu_model, str
        try:
            super().__init__(
                device=runtime.composer_device,
                precision=runtime.composer_precision,
                algorithms=clipping.other_algorithms,
                callbacks=[ReadBeforePause(), *callbacks] if runtime.reads_late else list(callbacks),
                **settings,
            )
        finally:
            collect_env.get_cpu_model = get_cpu_model
        state = RunState.adopt(self.state)
        state.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "amp_fp16")
        state.train_metrics = self._ensure_metrics_device_and_dtype(state.train_metrics or {})
        if hasattr(state.dataloader, "seek"):
            self.spin_dataloaders = False

        parts = (state, self.engine, runtime, loss_fn, clipping, self._backwards_create_graph)
        device_step = DeviceStep(*parts)
        if runtime.traces:
            from foundry_ext.training.replayed_step import ReplayedStep

            device_step = ReplayedStep(*parts)
        self._means_over_rows = describe(state.model).mean_over == "rows"
        by_tokens = self.accumulate_train_batch_on_tokens and not self._means_over_rows
        self.step = TrainStep(
            state, self.engine, self.logger, runtime, device_step, by_tokens, max_skipped_steps
        )
        self._original_model = _EvaluatedModel(state.model, device_step)
        if runtime.reads_late and runtime.is_main:
            for name in self._parts_that_wait():
                log.info(
                    "The host waits for each step, since %s may read its figures. If it doesn't, give the "
                    "class `accepts_late_steps = True`.",
                    name,
                )

    # The step

    def _train_batch(self, use_grad_scaling: bool) -> None:
        """Returning no losses keeps Composer from reading and reducing them again."""
        started = self.step.start(self._train_data_spec, self._asked_for_batch_at)
        if use_grad_scaling:
            self._tell_scaler(started.update)
        self.state.unread.append(lambda: self.step.record(started.result()))
        if not self._may_read_late(started):
            self.state.read_step()
        self.first_train_batch_complete = True

    def _may_read_late(self, started: StartedStep) -> bool:
        # The first step follows a compilation, and the user is waiting for a sign of life.
        if not self.runtime.reads_late or not self.first_train_batch_complete or self._parts_that_wait():
            return False
        # A metric that isn't made from the step's sums would hold the next step's values by then.
        metrics = self.state.train_metrics.values()
        return all(started.has_metric_sums and isinstance(metric, SUMMED_METRICS) for metric in metrics)

    def _parts_that_wait(self) -> list[str]:
        parts = (*self.state.callbacks, *self.state.algorithms)
        return [type(part).__name__ for part in parts if not accepts_late_steps(part)]

    def _use_closures(self) -> bool:
        return False

    def _tell_scaler(self, update: Update) -> None:
        """GradScaler's own check for an overflow would see only this rank's gradients."""
        scaler, device = self.state.scaler, self.runtime.device
        scaler.scale(torch.zeros((), device=device))  # makes its state, which it does on first use
        is_finite = math.isfinite(update.totals["total"]) and math.isfinite(update.grad_norm)
        found = {device: torch.tensor(float(not is_finite), device=device)}
        scaler._per_optimizer_states[id(self.state.optimizers[0])]["found_inf_per_device"] = found

    def _compute_and_log_metrics(self, dataloader_label: str, metrics: dict[str, Metric]) -> None:
        self.state.when_read(functools.partial(self._compute_metrics, dataloader_label, metrics))

    def _compute_metrics(self, label: str, metrics: dict[str, Metric]) -> None:
        """As Composer does, but what metrics.jsonl has is logged from there, under that one name."""
        state = self.state
        values = {name: metric.compute() for name, metric in metrics.items()}
        if label == "train":
            state.train_metric_values.update(values)
            others = [name for name in values if not isinstance(metrics[name], SUMMED_METRICS)]
            step = state.step_record.get("step")  # Composer's clock has not yet counted it.
        else:
            state.eval_metrics.setdefault(label, {}).update(metrics)
            state.eval_metric_values.update(values)
            others = [name for name in values if not is_number(values[name])]
            step = None
        if others:
            self.logger.log_metrics({f"metrics/{label}/{name}": values[name] for name in others}, step)

    # The ranks

    def _wrap_model_for_distributed(self, model: ComposerModel, optimizers: object) -> None:
        self.state.__class__ = _AlreadyParallel

    def _accumulate_time_across_ranks(
        self, num_samples: float, num_tokens: int, batch_time: datetime.timedelta
    ) -> tuple[int, int, datetime.timedelta]:
        samples, tokens, batch_time = super()._accumulate_time_across_ranks(
            num_samples, num_tokens, batch_time
        )
        # Context, tensor and pipeline ranks load the same rows.
        copies = dist.get_world_size() // self.runtime.data_size
        return samples // copies, tokens // copies, batch_time

    # The loaders

    def _spin_dataloaders_to_cur_epoch(self) -> None:
        if foundry.is_loaded():
            from foundry_ext.foundry.loaders import resume_packing

            if resume_packing(self.state):
                return
        super()._spin_dataloaders_to_cur_epoch()

    def _iter_dataloader(self, trainer_mode: TrainerMode) -> Iterator[Batch]:
        """As Composer's, but it starts where the run stands, and a loader's error reaches every rank."""
        is_training = trainer_mode == TrainerMode.TRAIN
        batches = self._rest_of_epoch() if is_training else self._first_batches(skipped=0)
        while True:
            if is_training:
                self._asked_for_batch_at = time.perf_counter()
                self.engine.run_event(Event.BEFORE_DATALOADER)
            outcome, batch, error = _LOADED, None, None
            try:
                batch = next(batches)
            except StopIteration:
                outcome = _ENDED
            except Exception as raised:
                outcome, error = _FAILED, raised
            outcome = self.runtime.max_over_ranks(outcome)
            if outcome == _FAILED:
                self.state.read_step()  # If that step calls for a rollback, it must not be saved.
                raise LoaderFailed(error, is_mid_step=is_training) from error
            if outcome == _ENDED:
                break
            if self._means_over_rows and not is_training:
                batch = without_filler(batch, DataSpec(self.state.dataloader))
            yield batch
        if is_training:
            self.engine.run_marker_only_event(Event.AFTER_DATALOADER)  # closes the profiler's span

    def _rest_of_epoch(self) -> Iterator[Batch]:
        loader, now = self.state.dataloader, self.state.timestamp
        if now.batch_in_epoch > 0:
            self.first_train_batch_complete = True  # or a resume at an epoch's end draws a warning
        # Composer itself skips the trained batches of a loader that can neither seek nor restore its state.
        starts_midway = "train" in self.state.dataset_resumption
        if hasattr(loader, "seek"):
            loader.seek(int(now.epoch), int(now.sample_in_epoch))
            starts_midway = True
        yield from self._first_batches(skipped=int(now.batch_in_epoch) if starts_midway else 0)

    def _first_batches(self, skipped: int) -> Iterator[Batch]:
        """The loader's batches, up to the epoch's length less the `skipped` that it starts after."""
        loader: Iterable[Batch] = self.state.dataloader
        length = self.state.dataloader_len
        yield from itertools.islice(loader, None if length is None else max(int(length) - skipped, 0))
