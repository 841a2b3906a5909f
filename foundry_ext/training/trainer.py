"""Composer's Trainer, with the step and everything about devices handed to a Runtime."""

import datetime
import gc
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from composer import Trainer
from composer.core import Algorithm, Callback, Event, State, TrainerMode
from composer.utils import dist
from torch import Tensor

from foundry_ext import foundry
from foundry_ext.errors import TrainingError
from foundry_ext.models.metrics import SUMMED_METRICS
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.training.clipping import Clipping
from foundry_ext.training.late_reads import ReadInTime, RunState
from foundry_ext.training.step import METRIC_SUMS, StepContext, StepMicrobatches


class _AlreadyParallel(State):
    """Composer wraps a model in DDP unless it believes that FSDP is on."""

    fsdp_enabled = True


class _EvaluatedByRuntime:
    """Stands for the model in Composer's evaluation loop, which otherwise calls it directly."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime

    def eval_forward(self, batch: Any) -> Any:
        return self._runtime.evaluate(self._model, batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


@dataclass(frozen=True)
class _Step:
    """What the host knows of a step without asking the device."""

    number: int
    lr: float
    tokens: int
    flops: float


class RuntimeTrainer(Trainer):
    """Trains a model that `runtime` has already laid out.

    After each step `state.step_record` holds its line of metrics.jsonl, and `state.step_flops` its FLOPs.
    Where the runtime reads late, asking for the record waits for the device, and `when_read` doesn't.
    """

    # An update is left out unless the step's loss and gradient norm are below these. A `when_read` call may
    # set them for the next step.
    update_limits = (math.inf, math.inf)

    def __init__(
        self,
        *,
        runtime: Runtime,
        loss_fn: Callable[[Any, Any], Any],
        algorithms: Sequence[Algorithm],
        max_skipped_steps: int,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> None:
        self.runtime = runtime
        self._loss_fn = loss_fn
        self._max_skipped_steps = max_skipped_steps
        self._clipping = Clipping(algorithms, runtime)
        self._waits_in_step = False
        self._late_metrics: set[str] = set()
        # Composer spends a second asking for the processor's name, and then logs only its own version.
        with patch("composer.utils.collect_env.get_cpu_model", str):
            super().__init__(
                device=runtime.composer_device,
                precision=runtime.composer_precision,
                algorithms=self._clipping.other_algorithms,
                callbacks=[ReadInTime(), *callbacks] if runtime.reads_late else list(callbacks),
                **settings,
            )
        state = self.state
        state.__class__ = RunState
        state.skipped_steps, state.step_record, state.step_flops = 0, {}, 0
        state.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "amp_fp16")
        self._original_model = _EvaluatedByRuntime(state.model, runtime)
        state.train_metrics = self._ensure_metrics_device_and_dtype(state.train_metrics)
        if hasattr(state.dataloader, "seek"):
            self.spin_dataloaders = False

    def _wrap_model_for_distributed(self, model: Any, optimizers: Any) -> None:
        self.state.__class__ = _AlreadyParallel

    def _use_closures(self) -> bool:
        return False

    def _spin_dataloaders_to_cur_epoch(self) -> None:
        if foundry.is_loaded():
            from foundry_ext.foundry.loaders import resume_packing

            if resume_packing(self.state):
                return
        super()._spin_dataloaders_to_cur_epoch()

    def _iter_dataloader(self, trainer_mode: TrainerMode) -> Iterator[Any]:
        batches = super()._iter_dataloader(trainer_mode)
        if trainer_mode != TrainerMode.TRAIN:
            yield from batches
            return
        loader, now = self.state.dataloader, self.state.timestamp
        if now.batch_in_epoch > 0:
            self.first_train_batch_complete = True  # or a resume at an epoch's end draws a warning
        if hasattr(loader, "seek"):
            loader.seek(int(now.epoch), int(now.sample_in_epoch))
        skips_trained_batches = hasattr(loader, "seek") or "train" in self.state.dataset_resumption
        if skips_trained_batches and self.state.dataloader_len is not None:
            batches = itertools.islice(batches, max(int(self.state.dataloader_len - now.batch_in_epoch), 0))
        self._step_start = time.perf_counter()
        for batch in batches:
            yield batch
            self._step_start = time.perf_counter()

    def _accumulate_time_across_ranks(
        self, num_samples: float, num_tokens: int, batch_time: datetime.timedelta
    ) -> tuple[int, int, datetime.timedelta]:
        samples, tokens, batch_time = super()._accumulate_time_across_ranks(
            num_samples, num_tokens, batch_time
        )
        # Context, tensor and pipeline ranks load the same rows.
        copies = dist.get_world_size() // self.runtime.data_size
        return samples // copies, tokens // copies, batch_time

    def _train_batch(self, use_grad_scaling: bool) -> None:
        """One step. Returning no losses keeps Composer from reading and reducing them again."""
        state, runtime, batch = self.state, self.runtime, self.state.batch
        optimizer, step = state.optimizers[0], int(state.timestamp.batch) + 1
        runtime.seed_step(state.rank_zero_seed, step)
        for metric in state.train_metrics.values():
            metric.reset()
        self.engine.run_event(Event.BEFORE_TRAIN_BATCH)
        optimizer.zero_grad(set_to_none=True)

        microbatches = self._forward_backward(step)
        state.batch = batch
        if use_grad_scaling:
            runtime.scale_gradients(state.model, 1 / state.scaler.get_scale())
        self._read_previous_step()
        known = _Step(
            step, float(optimizer.param_groups[0]["lr"]), int(microbatches.tokens), microbatches.flops
        )
        if runtime.reads_late:
            self._update_and_read_later(known, microbatches.totals)
        else:
            self._read_and_update(known, microbatches.totals, use_grad_scaling)
        self.first_train_batch_complete = True

    def _forward_backward(self, step: int) -> StepMicrobatches:
        """Under `auto`, a process on its own starts again with half the rows when it runs out of memory."""
        state, runtime, batch = self.state, self.runtime, self.state.batch
        context = StepContext(
            state,
            self.engine,
            runtime,
            self._train_data_spec,
            self._loss_fn,
            self.accumulate_train_batch_on_tokens,
            self._backwards_create_graph,
        )
        while True:
            microbatches, rows = StepMicrobatches(context), state.device_train_microbatch_size
            try:
                runtime.forward_backward(state.model, microbatches)
                return microbatches
            except torch.OutOfMemoryError as error:
                if rows == 1 or not runtime.retries_smaller:
                    smaller = (
                        f"Lower device_train_microbatch_size to {(rows + 1) // 2}"
                        if rows > 1
                        else "Shard more"
                    )
                    raise TrainingError(
                        f"Out of memory in step {step}, with microbatches of {rows}. "
                        f"{smaller}, or set activation_checkpointing: true.\n{error}"
                    ) from None
            rows = state.device_train_microbatch_size = (rows + 1) // 2
            warnings.warn(
                f"Step {step} ran out of memory, so microbatches now have {rows} rows.", stacklevel=1
            )
            # Outside the handler, whose traceback holds the activations.
            state.batch, state.outputs, state.loss = batch, None, None
            state.optimizers[0].zero_grad(set_to_none=True)
            for metric in state.train_metrics.values():
                metric.reset()
            gc.collect()
            runtime.seed_step(state.rank_zero_seed, step)

    def _read_previous_step(self) -> None:
        """The device is busy with this step's passes meanwhile, so the wait counts as this step's time."""
        self._waits_in_step = True
        try:
            self.state.read_step()
        finally:
            self._waits_in_step = False

    def _read_and_update(self, step: _Step, on_device: dict[str, Tensor], use_grad_scaling: bool) -> None:
        model, runtime, optimizer = self.state.model, self.runtime, self.state.optimizers[0]
        totals, norm = runtime.read_totals(on_device, runtime.gradient_norm(model))
        loss, (loss_limit, norm_limit) = totals["total"], self.update_limits
        is_finite = math.isfinite(loss) and math.isfinite(norm)
        is_accepted = is_finite and loss < loss_limit and norm < norm_limit
        if use_grad_scaling:
            self._tell_scaler(optimizer, overflowed=not is_finite)
        if is_accepted:
            self._clipping.apply(model, norm)
            self.engine.run_event(Event.AFTER_TRAIN_BATCH)
            optimizer.step()
        elif not is_finite and not (use_grad_scaling and math.isfinite(loss)):  # fp16 overflows by design
            self._count_skipped_step(step.number, loss, norm)
        runtime.end_step(optimizer)
        self._record(step, totals, norm, time.perf_counter() - self._step_start, skipped=not is_accepted)

    def _update_and_read_later(self, step: _Step, on_device: dict[str, Tensor]) -> None:
        """The same decisions, made by the device. The host learns of them during the next step."""
        state, runtime = self.state, self.runtime
        loss, norm = on_device["total"], runtime.gradient_norm(state.model)
        loss_limit, norm_limit = map(runtime.scalar, self.update_limits)
        accepted = (loss > -math.inf) & (loss < loss_limit) & (norm < norm_limit)  # false for a NaN
        self._clipping.apply(state.model, norm)
        self.engine.run_event(Event.AFTER_TRAIN_BATCH)
        fetch = runtime.update_if(accepted, state.optimizers[0], [*on_device.values(), norm])
        names, seconds = list(on_device), time.perf_counter() - self._step_start

        def read() -> None:
            start = time.perf_counter()
            is_accepted, (*values, norm) = fetch()
            waited = 0.0 if self._waits_in_step else time.perf_counter() - start
            totals = dict(zip(names, values, strict=True))
            if not (math.isfinite(totals["total"]) and math.isfinite(norm)):
                self._count_skipped_step(step.number, totals["total"], norm)
            self._record(step, totals, norm, seconds + waited, skipped=not is_accepted)
            self._compute_and_log_metrics("train", summed)

        summed = self._summed_metrics() if METRIC_SUMS[0] in names else {}
        self._late_metrics = set(summed)
        state.unread = (read,)
        if not self.first_train_batch_complete:
            state.read_step()  # it follows a compilation, and the user is waiting for a sign of life

    def _summed_metrics(self) -> dict[str, Any]:
        metrics = self.state.train_metrics
        return {name: metric for name, metric in metrics.items() if isinstance(metric, SUMMED_METRICS)}

    def _compute_and_log_metrics(self, dataloader_label: str, metrics: dict[str, Any]) -> None:
        if self.state.unread:
            metrics = {name: metric for name, metric in metrics.items() if name not in self._late_metrics}
        if metrics:
            super()._compute_and_log_metrics(dataloader_label, metrics)

    def _tell_scaler(self, optimizer: torch.optim.Optimizer, overflowed: bool) -> None:
        """GradScaler's own check would see only this rank's gradients."""
        scaler, device = self.state.scaler, self.runtime.device
        scaler.scale(torch.zeros((), device=device))  # makes its state, which it does on first use
        found = torch.tensor(float(overflowed), device=device)
        scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {device: found}

    def _count_skipped_step(self, step: int, loss: float, norm: float) -> None:
        allowed = self._max_skipped_steps
        fault = f"Step {step} is not finite (loss {loss:.4g}, gradient norm {norm:.4g})"
        if self.state.skipped_steps >= allowed:
            raise TrainingError(
                f"{fault}, so the run stops. The weights and checkpoints are untouched. Lower the "
                f"learning rate, set model.z_loss, or raise max_skipped_steps ({allowed}) to skip such steps."
            )
        self.state.skipped_steps += 1
        warnings.warn(
            f"{fault} and is skipped: {self.state.skipped_steps} of {allowed} allowed.", stacklevel=1
        )

    def _record(
        self, step: _Step, totals: dict[str, float], norm: float, seconds: float, skipped: bool
    ) -> None:
        state = self.state
        if sums := [totals.pop(name) for name in METRIC_SUMS if name in totals]:
            for metric in self._summed_metrics().values():
                metric.reset()  # read late, it would still hold the step before
                metric.sync_on_compute = metric._to_sync = False  # these sums are already global
                metric.add(*sums)
        state.total_loss_dict = {f"loss/train/{name}": value for name, value in totals.items()}
        self.logger.log_metrics(
            {
                **state.total_loss_dict,
                "grad_norm": norm,
                "trainer/device_train_microbatch_size": state.device_train_microbatch_size,
            }
        )
        loss = totals.pop("total")
        state.step_flops = step.flops
        state.step_record = {
            "step": step.number,
            "loss": loss,
            "cross_entropy": sums[0] / max(sums[2], 1) if sums else loss,
            "z_loss": 0.0,
            **totals,
            "grad_norm": norm,
            "lr": step.lr,
            "tokens": step.tokens,
            "step_seconds": seconds,
            **({"skipped": True} if skipped else {}),
        }
