"""Put a model on a machine: its memory there, whether that fits, and what would."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import psutil

from foundry_ext.config import RunConfig
from foundry_ext.config.hardware import DEVICE_TYPES, Devices, Hardware
from foundry_ext.config.layout import Layout, check_layout
from foundry_ext.config.placement import Placement
from foundry_ext.config.times import StepSize
from foundry_ext.errors import ConfigError
from foundry_ext.training.planner.memory import step_memory
from foundry_ext.training.planner.microbatch import with_fitting_microbatch
from foundry_ext.training.planner.model_summary import ModelSummary, summarize_model
from foundry_ext.training.resolve import resolve_run

USABLE_MEMORY = 0.9  # the rest is for the driver, the compiler's scratch space and fragmentation
_FRAGMENTATION = 0.5  # as measured: for speed, a run on CPUs keeps the memory that it frees
_MOST_DEVICES = 4096


@dataclass(frozen=True)
class Plan:
    """A run on hardware that need not be here."""

    config: RunConfig
    hardware: Hardware
    placement: Placement
    model: ModelSummary
    process_bytes: int  # what Python and the libraries take before any weights exist

    def steps_in(self, time: int | str, step_seconds: float | None = None) -> int | None:
        """None where that depends on the data, or on a speed that isn't given."""
        rows = self.config.global_train_batch_size
        step = StepSize(
            rows, rows * self.model.tokens_per_row, self.config.max_duration, seconds=step_seconds
        )
        return step.steps_until(time)

    @property
    def steps(self) -> int | None:
        return self.steps_in(self.config.max_duration)

    @property
    def capacity(self) -> float:
        """Of one device. Processes on a CPU share its memory."""
        sharing = self.placement.layout.devices if self.hardware.device_type == "cpu" else 1
        return self.hardware.memory / sharing

    @property
    def memory(self) -> dict[str, float]:
        """Bytes by part, on the fullest device."""
        layout, interval = self.placement.layout, self.steps_in(self.config.save_interval)
        parts = step_memory(self.model.footprint, self.config, self.placement)
        if self.hardware.device_type == "cpu":
            parts["heap fragmentation"] = _FRAGMENTATION * sum(parts.values())
            # A save copies the state to host memory, and keeps that buffer for the next one.
            weights, _, optimizer = self.model.footprint.held(layout)
            copy = (weights + optimizer) / (layout.data_size * layout.context)
            if interval and self.steps and interval >= self.steps:  # only once the activations are gone
                copy = max(copy - parts["activations"] - parts["loss"], 0)
            parts["checkpoint copy"] = 0 if interval == 0 else copy
            parts["Python and libraries"] = self.process_bytes
        return {name: size for name, size in parts.items() if size}

    @property
    def fits(self) -> bool:
        return sum(self.memory.values()) <= USABLE_MEMORY * self.capacity

    def alternatives(self) -> Iterator["Plan"]:
        """Other plans: the fewest devices first, and then the least splitting and recomputation."""
        batch = self.config.global_train_batch_size
        resharding = self.config.parallelism.model_copy(update={"reshard_after_forward": True})
        config = self.config.model_copy(update={"parallelism": resharding})
        configs = config, config.model_copy(update={"activation_checkpointing": True})
        for layout in self._layouts():
            try:
                check_layout(layout, self.model.split_limits, batch, None)
            except ConfigError:
                continue
            rows = batch // layout.data_size
            sizes = [size for size in range(self.placement.microbatch_size, 0, -1) if rows % size == 0]
            for config, size in itertools.product(configs, sizes):
                placement = replace(self.placement, layout=layout, batch_size=rows, microbatch_size=size)
                yield replace(self, config=config, placement=placement)

    def _layouts(self) -> Iterator[Layout]:
        """By how many devices share a row. Context parallelism comes before tensor, which sends more."""
        heads = None if DEVICE_TYPES[self.hardware.device_type].is_spmd else self.model.footprint.heads
        devices = self.placement.layout.devices
        most = devices if self.hardware.device_type == "cpu" else _MOST_DEVICES
        while devices <= most:
            for sharing in (2**power for power in range(devices.bit_length()) if devices % 2**power == 0):
                for tensor in (size for size in (1, 2, 4, 8) if size <= sharing):
                    if tensor == sharing or (heads and sharing <= heads.queries):
                        yield Layout(shard=devices // sharing, context=sharing // tensor, tensor=tensor)
            devices *= 2


def make_plan(config: RunConfig, hardware: Hardware, devices: Devices) -> Plan:
    run = resolve_run(config, lambda _: devices)
    model = summarize_model(run)
    batch, microbatch = config.global_train_batch_size, config.device_train_microbatch_size
    check_layout(run.placement.layout, model.split_limits, batch, microbatch)
    placement = with_fitting_microbatch(config, run.placement, model.footprint, hardware.memory)
    return Plan(config, hardware, placement, model, psutil.Process().memory_info().rss)
