"""One training step: start the device's work, read its results, and record them."""

import gc
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from composer.core import DataSpec, Engine, Event
from composer.loggers import Logger

from foundry_ext.errors import TrainingError
from foundry_ext.models.metrics import SUMMED_METRICS
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.training.device_step import METRIC_SUMS, DeviceStep, Update
from foundry_ext.training.diagnostics import Diagnostics
from foundry_ext.training.microbatches import StepMicrobatches
from foundry_ext.training.state import Record, RunState


@dataclass(frozen=True)
class StepResult:
    """What a step came to, over the global batch."""

    number: int  # from 1
    accepted: bool  # whether the optimizer took it
    terms: dict[str, float]  # of the loss, with their `total`
    metric_sums: list[float]  # as in METRIC_SUMS; empty for a model that doesn't give them
    grad_norm: float
    lr: float
    tokens: int
    flops: float
    seconds: float
    diagnostics: dict[str, float]  # empty, except at diagnostics_interval

    @property
    def loss(self) -> float:
        return self.terms["total"]

    def record(self) -> Record:
        """The step's line of metrics.jsonl."""
        record: Record = {"step": self.number, "loss": self.loss, "cross_entropy": self.loss, "z_loss": 0.0}
        if self.metric_sums:
            cross_entropy, _, count = self.metric_sums
            record["cross_entropy"] = cross_entropy / max(count, 1)
        record |= {name: value for name, value in self.terms.items() if name != "total"}
        record |= {"grad_norm": self.grad_norm, "lr": self.lr, "tokens": self.tokens}
        record |= {"flops": self.flops, "step_seconds": self.seconds} | self.diagnostics
        if not self.accepted:
            record["skipped"] = True
        return record


@dataclass(frozen=True)
class StartedStep:
    """A step that the device has been given. `result` waits for it, and is called once."""

    update: Update
    fetch: Callable[[], list[float]]  # the update's `accepted`, `grad_norm` and `totals`
    number: int
    lr: float
    tokens: int
    flops: float
    host_seconds: float
    diagnostics: dict[str, float]

    @property
    def has_metric_sums(self) -> bool:
        return METRIC_SUMS[0] in self.update.totals

    def result(self) -> StepResult:
        start = time.perf_counter()
        accepted, grad_norm, *values = self.fetch()
        seconds = self.host_seconds + time.perf_counter() - start
        if not accepted:
            self.update.undo()
        terms = dict(zip(self.update.totals, values, strict=True))
        sums = [terms.pop(name) for name in METRIC_SUMS if name in terms]
        return StepResult(
            self.number,
            bool(accepted),
            terms,
            sums,
            grad_norm,
            self.lr,
            self.tokens,
            self.flops,
            seconds,
            self.diagnostics,
        )


@dataclass
class TrainStep:
    """The host's part of a step.

    Args:
        state: Its `batch` is the one to train on, and it gets the step's figures.
        engine: Runs Composer's events.
        logger: Is told the size of a microbatch, which may shrink.
        runtime: The devices and ranks.
        device_step: The device's part.
        weighs_by_tokens: Whether a microbatch's share of the loss goes by label tokens, and not by rows.
        max_skipped_steps: How many steps that are not finite the run may leave out.
    """

    state: RunState
    engine: Engine
    logger: Logger
    runtime: Runtime
    device_step: DeviceStep
    weighs_by_tokens: bool
    max_skipped_steps: int

    def start(self, data: DataSpec, began: float) -> StartedStep:
        """Train on `state.batch`, which `data`'s loader was asked for at `began`, a `perf_counter` time."""
        state, runtime = self.state, self.runtime
        number = int(state.timestamp.batch) + 1
        every, diagnostics = runtime.config.diagnostics_every, None
        if every and number % every == 0:
            diagnostics = Diagnostics(state, runtime)
            diagnostics.forward(data)
        self._reset(number)
        self.engine.run_event(Event.BEFORE_TRAIN_BATCH)
        microbatches = self._forward_backward(number, data)

        # The previous step decides this one's limits. The device is busy with the passes meanwhile.
        seconds = time.perf_counter() - began
        state.read_step()
        began = time.perf_counter()

        if diagnostics:
            diagnostics.before_update(microbatches.loss_scale)
        lr = float(state.optimizers[0].param_groups[0]["lr"])
        loss_limit, norm_limit = map(runtime.scalar, state.update_limits)
        update = self.device_step.update(microbatches.totals, microbatches.loss_scale, loss_limit, norm_limit)
        fetch = runtime.start_reading([update.accepted, update.grad_norm, *update.totals.values()])
        health = diagnostics.after_update() if diagnostics else {}
        seconds += time.perf_counter() - began
        tokens = int(microbatches.tokens)
        return StartedStep(update, fetch, number, lr, tokens, microbatches.flops, seconds, health)

    def record(self, result: StepResult) -> None:
        """Give a step's figures to the state and the metrics."""
        state = self.state
        is_finite = math.isfinite(result.loss) and math.isfinite(result.grad_norm)
        # In fp16 a gradient overflows by design, whenever the loss scale has grown too large.
        is_overflow = state.scaler.is_enabled() and math.isfinite(result.loss)
        if not is_finite and not is_overflow:
            self._count_skipped_step(result)

        for metric in state.train_metrics.values():
            if result.metric_sums and isinstance(metric, SUMMED_METRICS):
                metric.reset()  # If this step was read late, so was the one that it still holds.
                metric.sync_on_compute = metric._to_sync = False  # The sums are already global.
                metric.add(*result.metric_sums)
        state.step_record = result.record()
        state.step_flops = result.flops
        state.total_loss_dict = {f"loss/train/{name}": value for name, value in result.terms.items()}
        self.logger.log_metrics({"trainer/device_train_microbatch_size": state.device_train_microbatch_size})

    def _reset(self, number: int) -> None:
        self.runtime.seed_step(self.state.rank_zero_seed, number)
        for metric in self.state.train_metrics.values():
            metric.reset()

    def _forward_backward(self, number: int, data: DataSpec) -> StepMicrobatches:
        """Under `auto`, a process on its own starts again with half the rows when it runs out of memory."""
        state, runtime = self.state, self.runtime
        batch = state.batch
        while True:
            state.optimizers[0].zero_grad(set_to_none=True)
            microbatches = StepMicrobatches(state, runtime, self.device_step, data, self.weighs_by_tokens)
            rows = state.device_train_microbatch_size
            fewer = (rows + 1) // 2
            try:
                runtime.forward_backward(state.model, microbatches)
                return microbatches
            except torch.OutOfMemoryError as error:
                if rows == 1 or not runtime.retries_smaller:
                    remedy = f"Lower device_train_microbatch_size to {fewer}" if rows > 1 else "Shard more"
                    raise TrainingError(
                        f"Out of memory in step {number}, with microbatches of {rows}. "
                        f"{remedy}, or set activation_checkpointing: true.\n{error}"
                    ) from None
            finally:
                state.batch = batch
            warnings.warn(
                f"Step {number} ran out of memory, so microbatches now have {fewer} rows.", stacklevel=1
            )
            # Freed outside the handler, whose traceback holds the activations.
            state.device_train_microbatch_size = fewer
            state.outputs = state.loss = None
            gc.collect()
            self._reset(number)

    def _count_skipped_step(self, result: StepResult) -> None:
        state, allowed = self.state, self.max_skipped_steps
        figures = f"loss {result.loss:.4g}, gradient norm {result.grad_norm:.4g}"
        fault = f"Step {result.number} is not finite ({figures})"
        if state.skipped_steps >= allowed:
            raise TrainingError(
                f"{fault}, so the run stops. The weights and checkpoints are untouched. Lower the "
                f"learning rate, set model.z_loss, or raise max_skipped_steps ({allowed}) to skip such steps."
            )
        state.skipped_steps += 1
        warnings.warn(f"{fault} and is skipped: {state.skipped_steps} of {allowed} allowed.", stacklevel=1)
