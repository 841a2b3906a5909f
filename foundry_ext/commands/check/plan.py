"""Put a model on a machine: its memory there, whether that fits, and what would."""

import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import torch

from foundry_ext.config import RunConfig
from foundry_ext.config.hardware import DEVICE_TYPES, Devices, Hardware
from foundry_ext.config.layout import Layout, check_layout
from foundry_ext.config.values import split_time
from foundry_ext.errors import ConfigError
from foundry_ext.ops.cpu import tuned_cpu
from foundry_ext.ops.loss import static as head_loss_static
from foundry_ext.ops.loss import tiled as head_loss_tiled
from foundry_ext.training.planner.memory import Footprint, MemorySettings, saved_bytes, step_memory
from foundry_ext.training.planner.microbatch import with_fitting_microbatch
from foundry_ext.training.planner.model_summary import ModelSummary, summarize_model
from foundry_ext.training.resolve import resolve_run

USABLE_MEMORY = 0.9  # the rest is for the driver, the compiler's scratch space and fragmentation
_MOST_DEVICES = 4096


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    hardware: Hardware
    precision: str
    model: ModelSummary
    settings: MemorySettings
    process_bytes: int  # what Python and the libraries take before any weights exist

    @property
    def steps(self) -> int | None:
        """None where that depends on the data or the clock."""
        amount, unit = split_time(self.config.max_duration)
        rows = self.config.global_train_batch_size
        per_step = {"ba": 1, "sp": rows, "tok": rows * self.model.tokens_per_row}.get(unit)
        return math.ceil(amount / per_step) if per_step else None

    @property
    def capacity(self) -> float:
        """Of one device. Processes on a CPU share its memory."""
        sharing = self.settings.layout.devices if self.hardware.device_type == "cpu" else 1
        return self.hardware.memory / sharing

    @property
    def memory(self) -> dict[str, float]:
        """Bytes by part, on the fullest device."""
        model, run = self.model.footprint, self.settings
        parts = step_memory(model, run, _logits_bytes(model, run, self.precision))
        if self.hardware.device_type == "cpu":
            parts["checkpoint copy"] = self._checkpoint_copy(parts)
            parts["Python and libraries"] = self.process_bytes
        return {name: size for name, size in parts.items() if size}

    @property
    def fits(self) -> bool:
        return sum(self.memory.values()) <= USABLE_MEMORY * self.capacity

    def alternative(self) -> "Plan | None":
        """A plan that fits, with the fewest devices and then the least splitting and recomputation."""
        return next((plan for plan in self._alternatives() if plan.fits), None)

    def _checkpoint_copy(self, parts: dict[str, float]) -> float:
        """A save copies the state to host memory, and keeps that buffer for the next one."""
        amount, unit = split_time(self.config.save_interval)
        if not amount:
            return 0.0
        size = saved_bytes(self.model.footprint, self.settings.layout)
        only_at_the_end = unit == "ba" and self.steps is not None and amount >= self.steps
        return max(size - parts["activations"] - parts["loss"], 0) if only_at_the_end else size

    def _alternatives(self) -> Iterator["Plan"]:
        devices = self.settings.layout.devices
        most_devices = devices if self.hardware.device_type == "cpu" else _MOST_DEVICES
        batch = self.config.global_train_batch_size
        recomputations = sorted({self.settings.recompute_every, 1}, key=lambda every: every == 1)
        while devices <= most_devices:
            for layout in self._layouts(devices):
                try:
                    check_layout(layout, self.model.split_limits, batch, None)
                except ConfigError:
                    continue
                device_rows = batch // layout.data_size
                most_rows = min(device_rows, self.settings.rows)
                for every in recomputations:
                    for rows in (size for size in range(most_rows, 0, -1) if device_rows % size == 0):
                        settings = dataclasses.replace(
                            self.settings,
                            layout=layout,
                            rows=rows,
                            microbatches=device_rows // rows,
                            recompute_every=every,
                            reshard_after_forward=True,
                        )
                        yield dataclasses.replace(self, settings=settings)
            devices *= 2

    def _layouts(self, devices: int) -> Iterator[Layout]:
        """By how many devices share a row. Context parallelism comes before tensor, which sends more."""
        heads = None if DEVICE_TYPES[self.hardware.device_type].is_spmd else self.model.footprint.heads
        for sharing in (2**power for power in range(devices.bit_length()) if devices % 2**power == 0):
            for tensor in (size for size in (1, 2, 4, 8) if size <= sharing):
                if tensor == sharing or (heads and sharing <= heads.queries):
                    yield Layout(shard=devices // sharing, context=sharing // tensor, tensor=tensor)


def make_plan(config: RunConfig, hardware: Hardware, devices: Devices) -> Plan:
    run = resolve_run(config, lambda _: devices)
    placement, precision = run.placement, run.placement.precision
    model = summarize_model(run)
    batch, microbatch = config.global_train_batch_size, config.device_train_microbatch_size
    check_layout(placement.layout, model.split_limits, batch, microbatch)
    placement = with_fitting_microbatch(config, placement, model.footprint, hardware.memory)
    settings = MemorySettings.of(config, placement)
    return Plan(config, hardware, precision, model, settings, psutil.Process().memory_info().rss)


@tuned_cpu()
def cpu_flop_rate() -> float:
    """The best of a few matrix products on all cores."""
    size = 1024
    matrix = torch.ones(size, size)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def _logits_bytes(model: Footprint, run: MemorySettings, precision: str) -> float:
    labels = run.rows * model.labels_per_row / run.layout.context
    vocabulary = model.vocabulary / run.layout.tensor
    if DEVICE_TYPES[run.device_type].is_spmd:
        logits = labels * vocabulary
        # A slice and its gradient.
        return 2 * (4 if precision == "fp32" else 2) * logits / head_loss_static.slice_count(logits)
    tiling = head_loss_tiled.CPU_TILING if run.device_type == "cpu" else head_loss_tiled.GPU_TILING
    return min(
        tiling.most_bytes, min(tiling.most_rows, labels / 2) * vocabulary * (4 if precision == "fp32" else 2)
    )
