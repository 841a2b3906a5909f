"""Composer's Trainer, with the step and everything about devices handed to a Runtime."""

import datetime
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from composer import Trainer
from composer.core import Algorithm, Event, State, TrainerMode
from composer.utils import dist

from foundry_ext import foundry
from foundry_ext.errors import TrainingError
from foundry_ext.models.metrics import SUMMED_METRICS
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.training.clipping import Clipping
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


class RuntimeTrainer(Trainer):
    """Trains a model that `runtime` has already laid out.

    After each step `state.step_record` holds its line of metrics.jsonl, and `state.step_flops` its FLOPs.
    """

    def __init__(
        self,
        *,
        runtime: Runtime,
        loss_fn: Callable[[Any, Any], Any],
        algorithms: Sequence[Algorithm],
        max_skipped_steps: int,
        **settings: Any,
    ) -> None:
        self.runtime = runtime
        self._loss_fn = loss_fn
        self._max_skipped_steps = max_skipped_steps
        self._clipping = Clipping(algorithms, runtime)
        # Composer spends a second asking for the processor's name, and then logs only its own version.
        with patch("composer.utils.collect_env.get_cpu_model", str):
            super().__init__(
                device=runtime.composer_device,
                precision=runtime.precision,
                algorithms=self._clipping.other_algorithms,
                **settings,
            )
        state = self.state
        state.__class__ = State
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
        # Tensor and pipeline ranks load the same rows.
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

        microbatches = StepMicrobatches(
            StepContext(
                state,
                self.engine,
                runtime,
                self._train_data_spec,
                self._loss_fn,
                self.accumulate_train_batch_on_tokens,
                self._backwards_create_graph,
            )
        )
        try:
            runtime.forward_backward(state.model, microbatches)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"Out of memory in step {step}, with microbatches of {state.device_train_microbatch_size}. "
                f"Lower device_train_microbatch_size, or set activation_checkpointing: true.\n{error}"
            ) from None
        state.batch = batch
        if use_grad_scaling:
            runtime.scale_gradients(state.model, 1 / state.scaler.get_scale())
        totals, norm = runtime.read_totals(microbatches.totals, runtime.gradient_norm(state.model))

        lr = float(optimizer.param_groups[0]["lr"])
        is_finite = math.isfinite(totals["total"]) and math.isfinite(norm)
        if use_grad_scaling:
            self._tell_scaler(optimizer, overflowed=not is_finite)
        if is_finite:
            self._clipping.apply(state.model, norm)
            self.engine.run_event(Event.AFTER_TRAIN_BATCH)
            optimizer.step()
        elif not (use_grad_scaling and math.isfinite(totals["total"])):  # the scaler overflows by design
            self._count_skipped_step(step, totals["total"], norm)
        runtime.end_step(optimizer)
        self.first_train_batch_complete = True
        self._record(step, totals, microbatches, {"grad_norm": norm, "lr": lr}, skipped=not is_finite)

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
        self,
        step: int,
        totals: dict[str, float],
        microbatches: StepMicrobatches,
        figures: dict[str, float],
        skipped: bool,
    ) -> None:
        state = self.state
        if sums := [totals.pop(name) for name in METRIC_SUMS if name in totals]:
            for metric in state.train_metrics.values():
                if isinstance(metric, SUMMED_METRICS):
                    metric.sync_on_compute = metric._to_sync = False  # these sums are already global
                    metric.add(*sums)
        state.total_loss_dict = {f"loss/train/{name}": value for name, value in totals.items()}
        self.logger.log_metrics(
            {
                **state.total_loss_dict,
                "grad_norm": figures["grad_norm"],
                "trainer/device_train_microbatch_size": state.device_train_microbatch_size,
            }
        )
        loss = totals.pop("total")
        state.step_flops = microbatches.flops
        state.step_record = {
            "step": step,
            "loss": loss,
            "cross_entropy": sums[0] / max(sums[2], 1) if sums else loss,
            "z_loss": 0.0,
            **totals,
            **figures,
            "tokens": int(microbatches.tokens),
            "step_seconds": time.perf_counter() - self._step_start,
            **({"skipped": True} if skipped else {}),
        }
